"""What a pool is: its resources, the snapshot they compile to, and how that travels."""

GATEWAY_CONFIG = "config.json"  # often beside the manifests, and not one of them
