"""The HTTP client that carries requests to servers."""
