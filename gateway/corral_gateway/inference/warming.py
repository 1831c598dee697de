"""The loads that no client waits for: ahead of need, of warm models, and back to the usual context."""

import asyncio

from corral_gateway.access.keys import NOBODY
from corral_gateway.inference.core import Inference
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import Job, Sink
from corral_gateway.inference.keep_alive import KeepAlive
from corral_gateway.inference.model_control import load_request
from corral_gateway.inference.plans import candidate_of, seconds_left
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.scheduling.fleet import Host
from corral_gateway.scheduling.ticket import Ending, Lease, Ticket

_FOR_EVER = 1e8  # seconds; Ollama shows a `keep_alive` of -1 as centuries


class Warmer:
    """Runs each load that the scheduler places by itself, as a job whose reply is discarded."""

    def __init__(self, inference: Inference, dispatcher: Dispatcher, keep_alive: KeepAlive) -> None:
        self._inference = inference
        self._dispatcher = dispatcher
        self._loads: dict[asyncio.Task[object], Host] = {}
        dispatcher.on_placed_load = self._start
        dispatcher.on_host_down = self._abandon
        dispatcher.on_warm_seen = keep_alive.renew_warm

    async def aclose(self) -> None:
        for load in self._loads:
            load.cancel()
        await asyncio.gather(*self._loads, return_exceptions=True)

    def _start(self, ticket: Ticket) -> None:
        assert ticket.lease is not None
        candidate = candidate_of(ticket.lease)
        operation, body = load_request(candidate, ticket.lease.num_ctx, _kept_for(ticket.lease))
        served_model = ServedModel(candidate.target.label, None, ((candidate.target,),))
        job = Job(operation, operation.read(body, b""), served_model, NOBODY, placed=ticket)
        load = asyncio.create_task(self._inference.run(job, Sink()))
        self._loads[load] = candidate.server_model.host
        load.add_done_callback(self._loads.pop)
        # A job that is cancelled before it begins has not taken the slot over.
        load.add_done_callback(lambda _: self._dispatcher.finish(ticket, Ending.NEUTRAL))

    def _abandon(self, host: Host) -> None:
        """Ends the loads on a host that vanished, which would hold their slots until the deadline."""
        for load, its_host in self._loads.items():
            if its_host is host:
                load.cancel()


def _kept_for(lease: Lease) -> float | None:
    """The `keep_alive` of a load. A model that is only reloaded keeps the time that it had left."""
    target = candidate_of(lease).target
    if lease.evicts is not lease.candidate.server_model or not (
        entry := target.server.loaded.get(target.key)
    ):
        return None
    return max(left, 1.0) if (left := seconds_left(entry)) < _FOR_EVER else -1
