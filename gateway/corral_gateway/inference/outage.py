"""Waiting for a server to come back, when it died under a job that no other can take."""

import asyncio
from time import monotonic

from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import timeouts_of
from corral_gateway.inference.plans import JobTicket
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.ticket import Denial
from corral_pool import probe

_POLL_SECONDS = 0.25


class Outage:
    """The wait of one job, which begins when the scheduler first finds no server for it."""

    def __init__(self, server: LiveServer, dispatcher: Dispatcher, inventory: Inventory) -> None:
        self.server, self._dispatcher, self._inventory = server, dispatcher, inventory
        self._began: float | None = None

    async def wait(self, ticket: JobTicket) -> bool:
        """Takes a denied ticket, and returns whether it is queued again within `timeouts.unavailable`."""
        while ticket.denial is Denial.UNAVAILABLE:
            is_first, now = self._began is None, monotonic()
            self._began = self._began or now
            if not is_first:
                if now - self._began >= timeouts_of(ticket.served_model).unavailable:
                    return False
                await asyncio.sleep(_POLL_SECONDS)
            if watcher := self._inventory.watcher_of(self.server):
                seconds = probe.TIMEOUT if is_first else _POLL_SECONDS
                await asyncio.wait([watcher.probe_now(listing=False)], timeout=seconds)
            if is_first and not ticket.resumes and watcher and self.server.health == "up":
                return False  # it has not died, and a client that has had nothing can ask again itself
            self._dispatcher.resubmit(ticket)
        return ticket.denial is None
