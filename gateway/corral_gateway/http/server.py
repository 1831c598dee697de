"""One port: how it is opened, and how it ends."""

import asyncio
import contextlib
import functools
import logging
import math
import signal
import socket
import ssl
from collections.abc import Callable, Coroutine, Generator
from time import monotonic
from types import FrameType
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from corral_gateway.config import open_files
from corral_gateway.config.settings import CannotStart, Settings, is_loopback
from corral_gateway.http.connection_limit import LimitedProtocol
from corral_gateway.http.heap import keep_trimming
from corral_gateway.http.tls_listener import TlsListener

log = logging.getLogger(__name__)

_BACKLOG = 2048
# Longer than any load balancer's, so that it never sends on a connection we are closing.
_KEEP_ALIVE_SECONDS = 620
# For the error frames to reach clients. One that does not read is then cut.
_ERROR_FRAME_SECONDS = 2.0


class Server(uvicorn.Server):
    """Told to exit, it accepts for `delay` more seconds, waits up to `grace`, and cancels what is left."""

    def __init__(
        self,
        app: ASGIApp,
        delay: float = 0,
        grace: float = 1,
        tls: ssl.SSLContext | None = None,
        *,
        share_of_files: float = open_files.CLIENTS_UP_TO,
        on_refused: Callable[[], None] = lambda: None,
    ) -> None:
        self._protocol = functools.partial(LimitedProtocol, share_of_files, on_refused)
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=self._protocol,  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            workers=1,
        )
        config.timeout_lame_duck = delay  # type: ignore[assignment]  # fractions work too
        super().__init__(config)
        self._longest_wait = delay + grace
        self._tls = tls
        self.grace_ends = math.inf  # by the monotonic clock, once it is stopping

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if (tls := self._tls) is None:
            await super().startup(sockets)
            return
        await super().startup([])
        protocol = functools.partial(
            self._protocol, config=self.config, server_state=self.server_state, app_state={}
        )
        self.servers += [
            cast(asyncio.Server, TlsListener(listener, tls, protocol)) for listener in sockets or ()
        ]

    def stop_on_signals(self) -> None:
        def stop(number: int, frame: FrameType | None) -> None:
            self.force_exit = self.should_exit  # a second signal does not wait
            self.should_exit = True

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # a gateway stops its two servers in order

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Replaces uvicorn's own limit, which would not wait for cancelled requests to tell their clients."""
        state, self.grace_ends = self.server_state, monotonic() + self._longest_wait
        if state.tasks:
            log.info("Stopping. Open requests: %d. A second signal ends them now", len(state.tasks))
        closing = asyncio.create_task(super().shutdown(sockets))
        await wait_until(lambda: closing.done() or self.force_exit, self._longest_wait)
        closing.cancel()
        for listener in self.servers:
            listener.close()
        for connection in [*state.connections]:
            connection.shutdown()
        if state.tasks:
            log.warning("Requests ended unfinished: %d", len(state.tasks))
        for task in state.tasks:
            task.cancel()
        await wait_until(lambda: not (state.tasks or state.connections), _ERROR_FRAME_SECONDS)
        for connection in [*state.connections]:
            connection.transport.abort()
        await wait_until(lambda: not state.tasks, _ERROR_FRAME_SECONDS)


async def wait_until(happened: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while not happened() and monotonic() < deadline:
        await asyncio.sleep(0.05)


def run_loop(main: Coroutine[None, None, None]) -> None:
    open_files.raise_limit()
    loop_factory = uvicorn.Config("", log_config=None, workers=1).get_loop_factory()
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        keep_trimming(runner.get_loop())
        runner.run(main)


def refuse_open_network(settings: Settings, *, has_keys: bool) -> None:
    if not (is_loopback(settings.host) or has_keys or settings.allow_anonymous):
        raise CannotStart(
            f"Anyone who can reach {settings.host} could use the pool. Add a key:\n"
            '  export OLLAMA_AGENT_TOKEN=$(python3 -c "import secrets; print(secrets.token_urlsafe())")\n'
            "or pass --allow-anonymous."
        )


def listen(host: str, port: int, flag: str) -> socket.socket:
    if host == "::" and not socket.has_dualstack_ipv6():  # the kernel has IPv6 turned off
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise CannotStart(f"Cannot listen on {host}:{port} (see {flag}): {error}") from None
