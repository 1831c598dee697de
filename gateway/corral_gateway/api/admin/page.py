"""The status page as one document. It holds no data: its script reads the admin port's routes."""

import functools
from importlib.resources import files
from importlib.resources.abc import Traversable

from corral_gateway.http.csp import csp_hash

_SHARED_SCRIPTS = ("dom.js", "table.js", "plot.js", "api.js", "shell.js")


@functools.cache
def status_page() -> tuple[str, dict[str, str]]:
    """The page's HTML, and the headers to send with it. shell.js says how to add a view."""
    static = files("corral_gateway.api.admin") / "static"
    views = sorted((static / "views").iterdir(), key=lambda file: file.name)
    style = "".join(map(_read, [static / "page.css", *(v for v in views if v.name.endswith(".css"))]))
    script = "".join(_read(static / name) for name in _SHARED_SCRIPTS)
    script += "".join(f"{{\n{_read(view)}}}\n" for view in views if view.name.endswith(".js")) + "start();\n"
    policy = (
        f"default-src 'none'; script-src {csp_hash(script)}; style-src {csp_hash(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return _read(static / "page.html").format(style=style, script=script), {"Content-Security-Policy": policy}


def _read(file: Traversable) -> str:
    return file.read_text("utf-8")
