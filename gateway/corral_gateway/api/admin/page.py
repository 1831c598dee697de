"""The status page as one document. It holds no data: its script reads `/status`."""

import base64
import functools
import hashlib
from importlib.resources import files


@functools.cache
def status_page() -> tuple[str, dict[str, str]]:
    """The page's HTML, and the headers to send with it."""
    html, style, script = (
        files("corral_gateway.api.admin").joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return html.format(style=style, script=script), {"Content-Security-Policy": policy}


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
