"""How fast a waiting request raises the replicas, and then reaches the new server."""
