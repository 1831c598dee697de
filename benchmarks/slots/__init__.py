"""Throughput of one real Ollama server with slots that nobody declared."""
