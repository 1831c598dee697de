"""The gateway: one Ollama in front of many."""
