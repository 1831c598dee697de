"""Running a gateway: its two ports, its config source, and its end."""

import asyncio
import contextlib
import gc
import math
import os
from time import monotonic

from corral_gateway import limits
from corral_gateway.app.admin_app import AdminApp
from corral_gateway.app.banner import banner
from corral_gateway.app.client_app import ClientApp
from corral_gateway.app.gateway import Gateway
from corral_gateway.config import open_files
from corral_gateway.config.settings import Settings
from corral_gateway.http.server import Server, listen, refuse_open_network, run_loop, wait_until
from corral_gateway.http.tls import server_context
from corral_gateway.usage.meter import Meter
from corral_gateway.usage.remote_ledger import RemoteLedger
from corral_pool.probe import load_client

_LAST_CALL_SECONDS = 2.0  # after a second signal, for a ledger that works to take the rest
_LOOKUP_SECONDS = 1.0
_MISSED_LOOKUPS = 3  # in a row, as one can fail by chance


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
            in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
            await gateway.meter.drain(
                _wait_for_ledger(gateway.meter, clients.grace_ends, in_pod=in_pod),
                _wait_for_second_signal(clients),
                folder_lasts=not in_pod,
            )
            admin.should_exit = True


async def _wait_for_ledger(meter: Meter, grace_ends: float, *, in_pod: bool) -> None:
    """Returns when a stop has waited long enough for a ledger that is away."""
    least, most = limits.USAGE_DRAIN_SECONDS
    patience = min(max(grace_ends - monotonic(), least), most)
    await wait_until(lambda: meter.is_wait_futile, least)
    # A Pod's data folder may be deleted with it, so usage on disk is not safe there.
    await wait_until(lambda: meter.is_wait_futile or (meter.is_on_disk and not in_pod), patience - least)
    if not (in_pod and isinstance(meter.ledger, RemoteLedger)):
        return
    # An upgrade restarts the ledger's gateway too, which can take its whole grace. So wait for as long as
    # the name of its Service resolves, which ends with an uninstall.
    missed = 0
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(grace_ends - monotonic()):
            while missed < _MISSED_LOOKUPS:
                missed = 0 if await meter.ledger.has_address() else missed + 1
                await asyncio.sleep(_LOOKUP_SECONDS)


async def _wait_for_second_signal(clients: Server) -> None:
    await wait_until(lambda: clients.force_exit, math.inf)
    await asyncio.sleep(_LAST_CALL_SECONDS)
