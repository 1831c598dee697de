"""Benchmarks. Each folder is one command: `python -m benchmarks.NAME`."""
