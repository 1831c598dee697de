"""The routes that clients and admins call."""
