"""What relaying costs: CPU, latency and memory, in front of a canned server."""
