"""The loads that no client waits for: ahead of need, and of models that are declared warm."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine

from corral_gateway.errors import GatewayError
from corral_gateway.inference.failures import ending_of
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.scheduling.fleet import Host
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import BLAMELESS, Candidate, Ending, Ticket
from corral_gateway.sharing.local import LocalCoordinator
from corral_pool import probe
from corral_pool.snapshot import Timeouts

# Renewed while the model is declared warm, so that it expires by itself once it is not.
WARM_SECONDS = 600.0
_RENEW_BELOW = 120.0


class BackgroundLoads:
    def __init__(
        self,
        model_control: ModelControl,
        sharing: LocalCoordinator,
        finish: Callable[[Ticket, Ending, int, Timing | None], None],
    ) -> None:
        self._model_control = model_control
        self._sharing = sharing
        self._finish = finish
        self._tasks: dict[asyncio.Task[None], Host] = {}

    def start(self, ticket: Ticket) -> None:
        assert ticket.lease is not None
        task = self._spawn(self._load(ticket), ticket.lease.candidate.server_model.host)
        task.add_done_callback(lambda _: self._finish(ticket, Ending.NEUTRAL, 0, None))

    def renew(self, candidate: Candidate, now: float) -> None:
        """Keeps a loaded warm model from expiring."""
        config = candidate.server_model.host.config
        runner = (
            candidate.server_model.host.runners.get(candidate.server_model.model)
            if config.up and not config.drain
            else None
        )
        if runner and not runner.busy and candidate.runs_on(runner) and runner.expires < now + _RENEW_BELOW:
            runner.expires = now + WARM_SECONDS
            self._spawn(self._renew(candidate), candidate.server_model.host)

    def abandon(self, host: Host) -> None:
        """A load on a host that vanished would hold its slot until the deadline."""
        for task, its_host in self._tasks.items():
            if its_host is host:
                task.cancel()

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _spawn(self, work: Coroutine[None, None, None], host: Host) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks[task] = host
        task.add_done_callback(self._tasks.pop)
        return task

    async def _load(self, ticket: Ticket) -> None:
        if (lease := ticket.lease) is None or not await self._sharing.take(ticket):
            return
        try:
            async with asyncio.timeout(Timeouts().first_byte):
                await self._model_control.make_room(lease)
                await self._model_control.load(
                    lease.candidate, WARM_SECONDS if lease.candidate.server_model.warm else None
                )
        except GatewayError as refusal:
            # Whatever the cause, the breaker must stop us from asking again at every probe.
            ending = ending_of(refusal)
            self._finish(ticket, Ending.FAILED if ending in BLAMELESS else ending, 0, None)
        except TimeoutError:
            self._finish(ticket, Ending.HUNG, 0, None)
        else:
            self._finish(ticket, Ending.DONE, 0, Timing())

    async def _renew(self, candidate: Candidate) -> None:
        with contextlib.suppress(GatewayError, TimeoutError):
            async with asyncio.timeout(probe.TIMEOUT):
                await self._model_control.load(candidate, WARM_SECONDS)
