"""For the Content-Security-Policy of the gateway's pages."""

import base64
import hashlib


def csp_hash(text: str) -> str:
    """The source that allows one inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
