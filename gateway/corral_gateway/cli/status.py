"""Asks a gateway for its status, once or until interrupted."""

import contextlib
import json
import time
from collections.abc import Callable

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from corral_gateway.api.admin.schemas import Status
from corral_gateway.cli.admin_client import NoAnswer, connect, read
from corral_gateway.cli.status_view import view

_REFRESH_SECONDS = 2.0


def run(url: str, key: str | None, find: str, *, watch: bool, as_json: bool) -> None:
    console = Console()
    with connect(url, key) as http:

        def ask() -> Status:
            return read(http, "status", Status.model_validate_json, {"find": find} if find else {})

        status = ask()
        if watch:
            with contextlib.suppress(KeyboardInterrupt):
                if console.is_terminal and not as_json:
                    _redraw(ask, console, status)
                else:
                    _append(ask, console, status, as_json)
        else:
            _print(console, status, as_json)


def _print(console: Console, status: Status, as_json: bool) -> None:
    if as_json:
        print(json.dumps(status.model_dump()), flush=True)  # in ASCII, so control characters are escaped
    else:
        console.print(view(status, console.width))


def _append(ask: Callable[[], Status], console: Console, status: Status, as_json: bool) -> None:
    _print(console, status, as_json)
    while True:
        time.sleep(_REFRESH_SECONDS)
        try:
            _print(console, ask(), as_json)
        except NoAnswer as error:
            Console(stderr=True).print(Text(str(error)), soft_wrap=True)


def _redraw(ask: Callable[[], Status], console: Console, status: Status) -> None:
    with Live(view(status, console.width), console=console, screen=True, auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(_REFRESH_SECONDS)
            try:
                status = ask()
                live.update(view(status, console.width))
            except NoAnswer as error:
                warning = Text(f"{error}\nWhat follows is out of date.", "bold red")
                live.update(Group(warning, view(status, console.width)))
