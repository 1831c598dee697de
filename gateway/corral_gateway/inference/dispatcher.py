"""Runs the scheduler on the event loop: feeds it events, and wakes the requests that it decides."""

import asyncio
from collections.abc import Callable, Iterable
from time import monotonic
from zlib import crc32

from corral_gateway.inference.background import BackgroundLoads
from corral_gateway.inference.call import Call
from corral_gateway.inference.failures import denial
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.plans import Plans
from corral_gateway.inference.routing import opening
from corral_gateway.inventory.catalog import UNLISTED, ServedModel, Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.scheduler import MOST_CRASHES, TICK, Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Denial, Ending, Lease, Plan, Ticket
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.wire.usage import estimate_tokens
from corral_pool.names import model_key

_NO_PLAN = Plan("", ())


class Dispatcher:
    def __init__(
        self,
        inventory: Inventory,
        model_control: ModelControl,
        scheduler: Scheduler,
        sharing: LocalCoordinator,
    ) -> None:
        self.scheduler = scheduler
        self.sharing = sharing
        self._inventory = inventory
        self._plans = Plans(inventory, scheduler, sharing)
        self.on_load: Callable[[Target], None] = lambda target: None
        self._outdated = True
        # In no line while the other replicas are asked, but they may go back. True once revoked.
        self._asking: dict[Ticket, bool] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._loads = BackgroundLoads(model_control, sharing, self.finish)
        inventory.on_change = self._changed
        sharing.on_split, sharing.on_decided = self._replan, self._wake

    def ticket_for(self, call: Call) -> Ticket:
        prompt, embeds, caller = call.request.prompt, call.operation.embeds, call.exchange.caller
        call.load_options, most_output = call.operation.demands(call.request)
        return Ticket(
            _NO_PLAN,
            Prefix(b"" if embeds else prompt),
            estimate_tokens(prompt),
            most_output if prompt and not embeds else 0,
            call.size,
            call,
            caller.account,
            caller.priority,
            crc32(opening(call.request)) if self.sharing.split > 1 and not embeds else None,
        )

    def submit(self, ticket: Ticket) -> None:
        """The ticket must be given to `finish`, whatever happens."""
        if self._outdated:
            self._replan()
        ticket.plan = self._plans.plan_for(ticket.owner)
        self._wake(self.scheduler.submit(ticket, monotonic()))

    async def lease(self, ticket: Ticket) -> Lease:
        """Waits for a slot that the other replicas agree to, or raises why there will be none."""
        while True:
            await self._decision(ticket)
            has_nowhere = ticket.denial is Denial.UNAVAILABLE and ticket.crashes < MOST_CRASHES
            if has_nowhere and any(server.health == "unknown" for server in self._inventory.servers):
                await (
                    self._inventory.first_probes()
                )  # one change may have put a new server in place of the old
                ticket.plan, ticket.denial = self._current_plan(ticket), None
                self.submit(ticket)
                await self._decision(ticket)
            if (lease := ticket.lease) is None:
                raise denial(ticket.owner, ticket)
            self._asking[ticket] = False
            try:
                if await self.sharing.take(ticket):
                    return lease
            finally:
                was_revoked = self._asking.pop(ticket)
            if was_revoked:
                self._wake(self.scheduler.revoke(lambda other: other is ticket, monotonic()))

    def revoke(self, is_revoked: Callable[[Call], bool]) -> None:
        """Refuses those of the waiting requests."""
        for asking in self._asking:
            self._asking[asking] |= is_revoked(asking.owner)
        self._wake(self.scheduler.revoke(lambda ticket: is_revoked(ticket.owner), monotonic()))

    async def _decision(self, ticket: Ticket) -> None:
        call: Call = ticket.owner
        if ticket.lease is None and ticket.denial is None:
            began, call.decided = monotonic(), asyncio.get_running_loop().create_future()
            self._keep_ticking()
            try:
                await call.decided
            finally:
                call.waited += monotonic() - began

    def started(self, ticket: Ticket, now: float) -> None:
        self.scheduler.started(ticket, now)
        self._look_after_load(ticket)

    def retry(self, ticket: Ticket, ending: Ending, timing: Timing | None = None) -> None:
        if self._outdated:
            self._replan()
        ticket.plan = self._current_plan(ticket)
        self.sharing.give_back(ticket, ending, 0, timing)
        self._wake(self.scheduler.retry(ticket, ending, monotonic(), timing))

    def finish(self, ticket: Ticket, ending: Ending, output: int = 0, timing: Timing | None = None) -> None:
        if ticket.lease is not None and ticket.lease.first_byte is None:
            self._look_after_load(ticket)
        self.sharing.give_back(ticket, ending, output, timing)
        self._wake(self.scheduler.finish(ticket, ending, monotonic(), output, timing))

    def context_of(self, served_model: ServedModel) -> int | None:
        """The most context that the offer's first backend runs with on a server that is up, if known."""
        if self._outdated:
            self._replan()
        for targets in served_model.choices:
            if up := [target for target in targets if target.server.health == "up"]:
                return max(self._plans.candidate(target).context or 0 for target in up) or None
        return None

    def degraded(self, server: LiveServer) -> str:
        """Why a server that passes its probes is avoided; empty if it is not."""
        host, now = self.scheduler.hosts.get(server.title), monotonic()
        if host is None or server.health != "up":
            return ""
        if host.breaker.state(now) != "closed":
            return "its requests fail"
        failing = {
            m.weights
            for m, server_model in host.server_models.items()
            if server_model.breaker.state(now) != "closed"
        }
        names = sorted(model.listed for model in server.models.values() if model.weights in failing)
        return f"its requests for {', '.join(names[:5] or [UNLISTED])} fail" if failing else ""

    async def aclose(self) -> None:
        await self._loads.aclose()

    def _changed(self, server: LiveServer | None, models_changed: bool) -> None:
        # Rebuilding waits for a request or a tick, as a starting pool changes with every model that is shown.
        self._outdated |= models_changed
        if server is None:
            self._replan()
        elif (watcher := self._inventory.watcher_of(server)) and watcher.server is server:
            now, host = monotonic(), self._plans.host(server)
            if not host.config.up:
                self._loads.abandon(host)
            self._wake(
                self.scheduler.observe(host, self._plans.loaded_models(server, now), server.loaded_at, now)
            )
            if not models_changed and any(model.warm for model in server.endpoint.models):
                self._keep_warm(server, now)

    def _keep_warm(self, server: LiveServer, now: float) -> None:
        if self._outdated:
            self._replan()
        for candidate in self._plans.warm.get(server.title, ()):
            self._loads.renew(candidate, now)
            self._wake(self.scheduler.warm(candidate, now))

    def _replan(self) -> None:
        self._outdated = False
        self._plans.rebuild()
        for ticket in self._asking:
            ticket.plan = self._current_plan(ticket)
        self._wake(self.scheduler.replan(self._current_plan, monotonic()))

    def _current_plan(self, ticket: Ticket) -> Plan:
        call: Call = ticket.owner
        if call.served_model.name != UNLISTED:
            served_model = self._inventory.catalog.get(model_key(call.request.model))
            call.served_model = served_model or ServedModel(call.served_model.name, None, ())
        return self._plans.plan_for(call)

    def _wake(self, decided: Iterable[Ticket]) -> None:
        for ticket in decided:
            if ticket.owner is None:
                self._loads.start(ticket)
            elif (future := ticket.owner.decided) is not None and not future.done():
                future.set_result(None)

    def _keep_ticking(self) -> None:
        if self._timer is None and self.scheduler.queues.all:
            self._timer = asyncio.get_running_loop().call_later(TICK, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self._keep_ticking()
        if self._outdated:
            self._replan()
        self._wake(self.scheduler.tick(monotonic()))

    def _look_after_load(self, ticket: Ticket) -> None:
        """To learn what it evicted, and the context that it runs with."""
        lease = ticket.lease
        if lease and lease.loads:
            lease.loads = False
            self.on_load(lease.candidate.target)
        if lease and lease.cold and (watcher := self._inventory.watcher_of(lease.candidate.target.server)):
            watcher.probe_now(listing=False)
