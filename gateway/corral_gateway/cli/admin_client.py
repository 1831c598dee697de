"""Reads from a gateway's admin port, for the commands that take `--admin-url`."""

import contextlib
from collections.abc import Callable, Mapping
from typing import TypeVar

import httpx2

from corral_gateway.api.text import escape_controls

T = TypeVar("T")

_CONNECT_SECONDS = 5.0
LEDGER_SECONDS = 60.0  # longer than the gateway waits for its ledger, so that it can name the cause


class CannotRead(Exception):
    """The gateway cannot be read. The text says why, with no key in it."""


class NoAnswer(CannotRead):
    """The gateway gave no answer, and asking again may help."""


def connect(url: str, key: str | None, seconds: float = _CONNECT_SECONDS) -> httpx2.Client:
    timeout = httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
    # A proxy from the environment would see the key.
    return httpx2.Client(base_url=_address(url), headers=_headers(key), timeout=timeout, trust_env=False)


def read(
    http: httpx2.Client, path: str, parse: Callable[[bytes], T], query: Mapping[str, str] | None = None
) -> T:
    """`parse` raises ValueError for a reply that is not this route's."""
    where = http.base_url.netloc.decode()
    try:
        reply = http.get(path, params=query)
    except httpx2.HTTPError as error:
        raise NoAnswer(
            f"The gateway at {where} does not answer: {escape_controls(str(error))}. See --admin-url"
        ) from None
    if reply.is_success:
        with contextlib.suppress(ValueError):
            return parse(reply.content)
    elif reply.status_code == 401 and "www-authenticate" in reply.headers:
        if "authorization" not in http.headers:
            raise CannotRead(
                f"The gateway at {where} needs an admin key: set CORRAL_ADMIN_KEY or --admin-key"
            )
        raise CannotRead(f"The gateway at {where} does not know this key, or refuses it{_cause(reply)}")
    elif reply.is_server_error:
        raise NoAnswer(f"The gateway at {where} answers with status {reply.status_code}{_cause(reply)}")
    elif cause := _cause(reply):
        raise CannotRead(f"The gateway at {where} refuses{cause}")
    raise CannotRead(
        f"{where} gave no {path} (HTTP {reply.status_code}). "
        "Is it the admin port, 2331 by default, of a gateway of this version?"
    )


def _cause(reply: httpx2.Response) -> str:
    """The gateway's own error after a colon, or nothing if the reply has none."""
    try:
        return f": {escape_controls(str(reply.json()['error'])[:500])}"
    except (ValueError, LookupError, TypeError):
        return ""


def _address(url: str) -> httpx2.URL:
    with contextlib.suppress(httpx2.InvalidURL, UnicodeError):
        address = httpx2.URL(url)
        if address.userinfo or address.query:
            raise CannotRead("--admin-url takes no credentials and no query; put the key in CORRAL_ADMIN_KEY")
        if address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) <= 65535:
            return address
    raise CannotRead("--admin-url takes a URL such as http://127.0.0.1:2331")


def _headers(key: str | None) -> dict[bytes, bytes]:
    key = (key or "").strip()
    if not key.isprintable():
        raise CannotRead("The admin key has a line break or a control character in it")
    return {b"Authorization": f"Bearer {key}".encode()} if key else {}
