"""What a pool is: its resources, the snapshot they compile to, and how that travels."""
