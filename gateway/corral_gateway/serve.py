"""Running a gateway: its two ports, its config source, and its end."""

import asyncio
import contextlib
import gc
import signal
import socket
from collections.abc import Generator
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from corral_gateway.access.origins import is_loopback
from corral_gateway.admin.app import admin_app
from corral_gateway.app import ClientApp
from corral_gateway.banner import banner
from corral_gateway.config.settings import CannotStart, Settings
from corral_gateway.gateway import Gateway
from corral_gateway.outlet import OutletProtocol

_BACKLOG = 2048
# Longer than any load balancer's, so that it never sends on a connection we are closing.
_KEEP_ALIVE_SECONDS = 620


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                http=OutletProtocol,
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
        )

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # `_serve` stops the two servers in order


def run(settings: Settings) -> None:
    loop_factory = uvicorn.Config("", log_config=None, workers=1).get_loop_factory()
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        runner.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    async with contextlib.aclosing(Gateway(settings)) as gateway:
        if not (is_loopback(settings.host) or gateway.door.keyring.required or settings.allow_anonymous):
            raise CannotStart(
                f"Anyone who can reach {settings.host} could use the pool. Add a key:\n"
                '  export OLLAMA_AGENT_TOKEN=$(python3 -c "import secrets; print(secrets.token_urlsafe())")\n'
                "or pass --allow-anonymous."
            )
        client_socket = _listen(settings.host, settings.port, "--port")
        admin_socket = _listen(settings.admin_host, settings.admin_port, "--admin-port")
        clients, admin = _Server(ClientApp(gateway)), _Server(admin_app(gateway))

        def stop(number: int, frame: FrameType | None) -> None:
            clients.force_exit = clients.should_exit  # a second signal does not wait
            clients.should_exit = True

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(admin.serve([admin_socket]))
            background = [tasks.create_task(gateway.source.follow())]
            await gateway.inventory.first_probes()
            print(banner(gateway, client_socket, admin_socket), flush=True)
            # What start-up made lives for good, and a request's objects are freed by their counts.
            gc.freeze()
            gc.set_threshold(20_000, 20, 20)
            if gateway.store:
                background.append(tasks.create_task(gateway.store.run()))
            await clients.serve([client_socket])
            # Config and scrapes reach a gateway until its last request has ended.
            for task in background:
                task.cancel()
            admin.should_exit = True


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except (OSError, ValueError) as error:
        raise CannotStart(f"Cannot listen on {host}:{port} (see {flag}): {error}") from None
