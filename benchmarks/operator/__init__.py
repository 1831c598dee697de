"""How fast a change is served, and what the operator and a sidecar hold in memory."""
