"""How long a caller waits beside one that floods the queue."""
