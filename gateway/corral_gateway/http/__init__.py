"""Serving HTTP: connections, one request and its reply, and forwarding to another gateway."""
