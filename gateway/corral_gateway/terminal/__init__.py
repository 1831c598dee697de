"""`corral status`."""
