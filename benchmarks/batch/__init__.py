"""Embedding batches, split over simulated servers."""
