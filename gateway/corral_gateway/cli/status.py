"""Asks a gateway for its status, once or until interrupted."""

import contextlib
import json
import time

import httpx2
from pydantic import ValidationError
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from corral_gateway.api.admin.schemas import Status
from corral_gateway.cli.status_view import escape_controls, view

_REFRESH_SECONDS = 2.0
_TIMEOUT_SECONDS = 5.0


class NoStatus(Exception):
    """The status cannot be read. The text says why, with no key in it."""


class NoAnswer(NoStatus):
    """The gateway gave no answer, and asking again may help."""


def run(url: str, key: str | None, *, watch: bool, as_json: bool) -> None:
    console = Console()
    # A proxy from the environment would see the key.
    with httpx2.Client(
        base_url=_address(url), headers=_headers(key), timeout=_TIMEOUT_SECONDS, trust_env=False
    ) as http:
        status = _read(http)
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                if console.is_terminal and not as_json:
                    _redraw(http, console, status)
                else:
                    _append(http, console, status, as_json)
        else:
            _print(console, status, as_json)


def _print(console: Console, status: Status, as_json: bool) -> None:
    if as_json:
        print(json.dumps(status.model_dump()), flush=True)  # in ASCII, so control characters are escaped
    else:
        console.print(view(status, console.width))


def _append(http: httpx2.Client, console: Console, status: Status, as_json: bool) -> None:
    _print(console, status, as_json)
    while True:
        time.sleep(_REFRESH_SECONDS)
        try:
            _print(console, _read(http), as_json)
        except NoAnswer as error:
            Console(stderr=True).print(Text(str(error)), soft_wrap=True)


def _redraw(http: httpx2.Client, console: Console, status: Status) -> None:
    with Live(view(status, console.width), console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(_REFRESH_SECONDS)
            try:
                status = _read(http)
                live.update(view(status, console.width))
            except NoAnswer as error:
                warning = Text(f"{error}\nWhat follows is out of date.", "bold red")
                live.update(Group(warning, view(status, console.width)))


def _address(url: str) -> httpx2.URL:
    with contextlib.suppress(httpx2.InvalidURL, UnicodeError):
        address = httpx2.URL(url)
        if address.userinfo or address.query:
            raise NoStatus("--admin-url takes no credentials and no query; put the key in CORRAL_ADMIN_KEY")
        if address.scheme in ("http", "https") and address.host and 0 <= (address.port or 0) <= 65535:
            return address
    raise NoStatus("--admin-url takes a URL such as http://127.0.0.1:2331")


def _headers(key: str | None) -> dict[bytes, bytes]:
    key = (key or "").strip()
    if not key.isprintable():
        raise NoStatus("The admin key has a line break or a control character in it")
    return {b"Authorization": f"Bearer {key}".encode()} if key else {}


def _read(http: httpx2.Client) -> Status:
    where = http.base_url.netloc.decode()
    try:
        reply = http.get("status")
    except httpx2.HTTPError as error:
        raise NoAnswer(
            f"The gateway at {where} does not answer: {escape_controls(str(error))}. See --admin-url"
        ) from None
    if reply.status_code == 401 and "www-authenticate" in reply.headers:
        if "authorization" in http.headers:
            raise NoStatus(f"The gateway at {where} does not know this key")
        raise NoStatus(f"The gateway at {where} needs an admin key: set CORRAL_ADMIN_KEY or --admin-key")
    if reply.status_code == 403:
        raise NoStatus(f"The gateway at {where} refuses: {escape_controls(reply.text[:200])}")
    if reply.is_server_error:
        raise NoAnswer(f"The gateway at {where} answers with status {reply.status_code}")
    try:
        return Status.model_validate_json(reply.content)
    except ValidationError:
        raise NoStatus(
            f"{where} gave no status (HTTP {reply.status_code}). "
            "Is it the admin port, 2331 by default, of a gateway of this version?"
        ) from None
