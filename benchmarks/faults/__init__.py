"""What clients see when one of three real Ollama servers fails."""
