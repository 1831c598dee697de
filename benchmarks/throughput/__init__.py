"""A real gateway in front of simulated servers, in real time."""
