"""The gateway's scheduler as a policy, fed with the events that the dispatcher and the watchers give it."""

import math
import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.policies import Policy
from benchmarks.fleet.prompts import as_bytes
from benchmarks.fleet.server import EMBEDDER, Request, Server
from corral_gateway.inference.keep_alive import LINGER_SECONDS
from corral_gateway.inference.plans import MOST_EMBEDDINGS
from corral_gateway.inventory.watcher import INTERVAL
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fleet import Host, HostConfig, ServerModel
from corral_gateway.scheduling.loaded_models import LoadedModel
from corral_gateway.scheduling.matching import TICK
from corral_gateway.scheduling.prefix import NO_PREFIX, Prefix
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Plan, Ticket

_SHORTEST_PAUSE = 0.1  # between two probes of a server
_ROUND_TRIP = 0.005


class Corral(Policy):
    """It is told nothing about the servers."""

    is_told = False

    def __init__(self, clock: Clock, servers: Sequence[Server], rng: random.Random) -> None:
        super().__init__(clock, servers, rng)
        self.seconds = 0.0  # of CPU, in the scheduler
        self.placed = 0
        self.scheduler = scheduler = Scheduler()
        self._hosts = [
            scheduler.set_host(str(n), HostConfig(max_loaded=s.machine.most_models if self.is_told else None))
            for n, s in enumerate(servers)
        ]
        self._server_models = {
            model: [
                self._server_model(host, server, model)
                for host, server in zip(self._hosts, servers, strict=True)
            ]
            for model in servers[0].load_seconds
        }
        self._plans = {
            model: Plan(model, (tuple(map(Candidate, on_hosts)),), max_waiting=10**9)
            for model, on_hosts in self._server_models.items()
        }
        self._waiting: dict[Ticket, Request] = {}
        self._is_ticking = False
        self._probed_at = [-math.inf] * len(servers)
        self._probe_at = [math.inf] * len(servers)
        for number in range(len(servers)):
            self._probe_in(number, rng.random() * INTERVAL)

    def _server_model(self, host: Host, server: Server, model: str) -> ServerModel:
        """The gateway sees from a model's capabilities that it is an embedder, which has one slot."""
        if model.startswith(EMBEDDER):
            return self.scheduler.server_model(host, model, 1, ahead=MOST_EMBEDDINGS - 1)
        return self.scheduler.server_model(host, model, server.machine.parallel if self.is_told else None)

    def send(self, request: Request) -> None:
        embeds = request.model.startswith(EMBEDDER)
        prefix, max_output = (NO_PREFIX, 0) if embeds else (Prefix(as_bytes(request.prompt)), math.inf)
        ticket = Ticket(
            self._plans[request.model], prefix, request.tokens, max_output, streams=request.streams
        )
        self._waiting[ticket] = request
        self._event(partial(self.scheduler.submit, ticket))

    def _event(self, event: Callable[[float], list[Ticket]]) -> None:
        began = time.process_time()
        decided = event(self.clock.now)
        self.seconds += time.process_time() - began
        for ticket in decided:
            self._start(ticket)
        if self._waiting and not self._is_ticking:
            self._is_ticking = True
            self.clock.after(TICK, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        self._event(self.scheduler.tick)
        for number, host in enumerate(self._hosts):
            if host.needs_probe:
                self._probe_soon(number)

    def _probe_soon(self, number: int) -> None:
        self._probe_in(number, max(self._probed_at[number] + _SHORTEST_PAUSE - self.clock.now, _ROUND_TRIP))

    def _probe_in(self, number: int, delay: float) -> None:
        if (due := self.clock.now + delay) < self._probe_at[number]:
            self._probe_at[number] = due
            self.clock.after(delay, partial(self._probe, number, due))

    def _probe(self, number: int, due: float) -> None:
        if due != self._probe_at[number]:  # an earlier probe took its place
            return
        self._probed_at[number], self._probe_at[number] = due, math.inf
        self._probe_in(number, INTERVAL)
        seen = {
            self._server_models[model][number]: LoadedModel(expires=max(expires, due))
            for model, expires in self.servers[number].loaded().items()
        }
        self._event(partial(self.scheduler.observe, self._hosts[number], seen, due))

    def _start(self, ticket: Ticket) -> None:
        lease = ticket.lease
        assert lease is not None, ticket.denial
        host, model = lease.candidate.server_model.host, lease.candidate.server_model.model
        number = int(host.name)
        server = self.servers[number]
        request = self._waiting.pop(ticket, None) or Request(model.weights, streams=False)
        on_first_token, on_done = request.on_first_token, request.on_done

        def probe_after_load() -> None:
            if lease.cold:
                lease.loads = False
                self._probe_soon(number)

        def first_token() -> None:
            if request.streams:
                self.scheduler.started(ticket, self.clock.now)
                probe_after_load()
            on_first_token()

        def done() -> None:
            if not request.streams:
                probe_after_load()
            timing = _timing(request, server)
            self._event(lambda now: self.scheduler.finish(ticket, Ending.DONE, now, request.output, timing))
            on_done()

        request.on_first_token, request.on_done = first_token, done
        self.placed += 1
        if lease.unload:
            server.unload(lease.unload.model.weights)
        if request.unloads and lease.runner.has_other_users:
            request.linger = LINGER_SECONDS
        elif request.unloads:
            lease.unloads = True
            self.scheduler.unloaded(lease.candidate.server_model, self.clock.now)
        server.send(request)


class ToldCorral(Corral):
    """It is told `parallel` and `maxLoadedModels`."""

    is_told = True


def _timing(request: Request, server: Server) -> Timing:
    """What Ollama's reply says. Of an embedder's, the gateway takes only the total."""
    if not request.prompt:
        return Timing()
    if request.model.startswith(EMBEDDER):
        return Timing(total=request.total_seconds)
    return Timing(
        request.load_seconds,
        request.prompt_seconds,
        request.output_seconds,
        request.total_seconds,
        request.cached / request.tokens if server.profile.reports_cached else None,
    )
