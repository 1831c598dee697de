"""Running a gateway: its two ports, its config source, and its end."""

import asyncio
import contextlib
import gc
from time import monotonic

from corral_gateway import limits
from corral_gateway.app.admin_app import AdminApp
from corral_gateway.app.banner import banner
from corral_gateway.app.client_app import ClientApp
from corral_gateway.app.gateway import Gateway
from corral_gateway.config import open_files
from corral_gateway.config.settings import Settings
from corral_gateway.http.server import Server, listen, refuse_open_network, run_loop
from corral_gateway.http.tls import server_context
from corral_pool.probe import load_client


def run(settings: Settings) -> None:
    load_client()  # or the first pull would stall every stream
    run_loop(_serve(settings))


async def _serve(settings: Settings) -> None:
    tls = server_context(settings)
    async with contextlib.aclosing(Gateway(settings)) as gateway:
        refuse_open_network(settings, has_keys=gateway.authenticator.keyring.required)
        client_socket = listen(settings.host, settings.port, "--port")
        admin_socket = listen(settings.admin_host, settings.admin_port, "--admin-port")
        clients = Server(
            ClientApp(gateway),
            settings.shutdown_delay,
            settings.shutdown_grace,
            tls,
            on_refused=gateway.recorder.counters.refused_connection,
        )
        admin = Server(AdminApp(gateway, lambda: clients.should_exit), share_of_files=open_files.ADMINS_UP_TO)
        clients.stop_on_signals()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(admin.serve([admin_socket]))
            background = [
                tasks.create_task(gateway.source.follow()),
                tasks.create_task(gateway.coordinator.run()),
                tasks.create_task(gateway.meter.run()),
            ]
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
            await asyncio.wait(background)
            least, most = limits.USAGE_DRAIN_SECONDS
            patience = min(max(clients.grace_ends - monotonic(), least), most)
            await gateway.meter.drain(patience, lambda: clients.force_exit)
            admin.should_exit = True
