"""Time to first token on two real Ollama servers."""
