"""Ollama's defences against web pages that call a local server: the Host and Origin rules."""

import ipaddress
import re
import socket
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from corral_gateway.config.settings import is_loopback

_HOST_AND_PORT = re.compile(r"\[?(.*?)\]?(?::\d+)?", re.DOTALL)
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal")
_LOCAL_ORIGIN = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0)(:\d+)?|(app|file|tauri|vscode-webview|vscode-file)://.*"
)


def host_name(header: str) -> str:
    parts = _HOST_AND_PORT.fullmatch(header)
    return (parts[1] if parts else header).lower()


@lru_cache(maxsize=256)
def is_local_host(name: str) -> bool:
    """Whether a Host is local: false for a name that a stranger's DNS could point at this machine."""
    try:
        return ipaddress.ip_address(name).is_private
    except ValueError:
        return (
            is_loopback(name) or name in ("", socket.gethostname().lower()) or name.endswith(_LOCAL_SUFFIXES)
        )


def is_local_origin(origin: str, host_header: str) -> bool:
    return origin in (f"http://{host_header}", f"https://{host_header}") or bool(
        _LOCAL_ORIGIN.fullmatch(origin)
    )


def matches(text: str, patterns: Iterable[str]) -> bool:
    """Whether any pattern matches the text, in any case. A `*` stands for any text."""
    return any(
        fnmatchcase(text.lower(), pattern.lower().rstrip("/").replace("[", "[[]")) for pattern in patterns
    )
