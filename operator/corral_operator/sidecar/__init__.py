"""Sidecar injection: the webhook, its certificate, and whose tokens the gateways admit."""
