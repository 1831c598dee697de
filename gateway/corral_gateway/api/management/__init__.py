"""Pulling, creating, copying and deleting models on every server that it concerns."""
