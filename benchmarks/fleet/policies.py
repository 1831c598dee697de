"""Ways to choose a server. The baselines send at once, and let the server queue."""

import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.server import Request, Server
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fleet import HostConfig
from corral_gateway.scheduling.loaded_models import LoadedModel
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.scheduler import TICK, Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Plan, Ticket

_PROBE_INTERVAL = 2.0
_BYTES_PER_TOKEN = 4


class Policy:
    def __init__(self, clock: Clock, servers: Sequence[Server], rng: random.Random) -> None:
        self.clock, self.servers, self.rng = clock, servers, rng

    def send(self, request: Request) -> None:
        self.choose(request).send(request)

    def choose(self, request: Request) -> Server:
        raise NotImplementedError

    def least_busy(self, servers: Sequence[Server]) -> Server:
        return min(servers, key=lambda server: (server.open_requests, self.rng.random()))


class RoundRobin(Policy):
    _turn = 0

    def choose(self, request: Request) -> Server:
        self._turn += 1
        return self.servers[self._turn % len(self.servers)]


class LeastConnections(Policy):
    def choose(self, request: Request) -> Server:
        return self.least_busy(self.servers)


class PrefixHashing(Policy):
    """Consistent hashing with bounded loads: a chat moves on from a server with over 1.25 times the mean."""

    def choose(self, request: Request) -> Server:
        servers = self.servers
        bound = math.ceil(1.25 * (sum(server.open_requests for server in servers) + 1) / len(servers))
        start = random.Random(request.chat).randrange(len(servers))
        return next(s for s in itertools.chain(servers[start:], servers[:start]) if s.open_requests < bound)


class LoadedFirst(Policy):
    """Picks the model's least busy runner. It knows at once what is loaded, and adds one when all queue."""

    most_queued = 2  # the best of 0, 1, 2, 4 and 8 on the tuning seeds

    def choose(self, request: Request) -> Server:
        def users(server: Server) -> int:
            runner = server.runners.get(request.model)
            return (runner.users if runner else 0) + sum(r.model == request.model for r in server.pending)

        holders = [server for server in self.servers if request.model in server.runners or users(server)]
        best = min(holders, key=lambda server: (users(server), self.rng.random()), default=None)
        others = [server for server in self.servers if server not in holders]
        if best is not None and (not others or users(best) < best.parallel + self.most_queued):
            return best
        # Only a server with an idle model, or free memory, can load at once.
        free = [
            s
            for s in others
            if not s.pending and sum(r.users > 0 for r in s.runners.values()) < s.most_models
        ]
        return self.least_busy(free or others) if free or best is None else best


class Corral(Policy):
    """The gateway's scheduler. It is told `parallel` and `maxLoadedModels`, and learns the rest."""

    def __init__(self, clock: Clock, servers: Sequence[Server], rng: random.Random) -> None:
        super().__init__(clock, servers, rng)
        self.seconds = 0.0  # of CPU, in the scheduler
        self.placed = 0
        self.scheduler = scheduler = Scheduler()
        hosts = [
            scheduler.set_host(str(number), HostConfig(max_loaded=server.most_models))
            for number, server in enumerate(servers)
        ]
        self._plans = {}
        self._waiting: dict[Ticket, Request] = {}
        for model in servers[0].load_seconds:
            candidates = [
                Candidate(scheduler.server_model(host, model, server.parallel))
                for host, server in zip(hosts, servers, strict=True)
            ]
            self._plans[model] = Plan(model, (tuple(candidates),), max_waiting=10**9)
        self._every(TICK, lambda: self._event(scheduler.tick))
        for number in range(len(servers)):
            clock.after(
                rng.random() * _PROBE_INTERVAL,
                partial(self._every, _PROBE_INTERVAL, partial(self._probe, number)),
            )

    def send(self, request: Request) -> None:
        prompt = random.Random(request.chat).randbytes(request.prompt * _BYTES_PER_TOKEN)
        ticket = Ticket(self._plans[request.model], Prefix(prompt), request.prompt, math.inf)
        self._waiting[ticket] = request
        self._event(partial(self.scheduler.submit, ticket))

    def _every(self, interval: float, action: Callable[[], None]) -> None:
        action()
        self.clock.after(interval, partial(self._every, interval, action))

    def _probe(self, number: int) -> None:
        server, host = self.servers[number], self.scheduler.hosts[str(number)]
        seen = {
            self.scheduler.server_model(host, model, server.parallel): LoadedModel()
            for model in server.loaded()
        }
        self._event(partial(self.scheduler.observe, host, seen, self.clock.now))

    def _event(self, event: Callable[[float], list[Ticket]]) -> None:
        began = time.process_time()
        decided = event(self.clock.now)
        self.seconds += time.process_time() - began
        for ticket in decided:
            self._start(ticket)

    def _start(self, ticket: Ticket) -> None:
        assert ticket.lease is not None
        candidate = ticket.lease.candidate
        server = self.servers[int(candidate.server_model.host.name)]
        request = self._waiting.pop(ticket, None) or Request(candidate.server_model.model.weights, -1, 0, 0)
        on_first_token, on_done = request.on_first_token, request.on_done

        def first_token() -> None:
            self.scheduler.started(ticket, self.clock.now)
            on_first_token()

        def done() -> None:
            timing = Timing(request.load_seconds or None, request.prompt_seconds, request.output_seconds)
            self._event(lambda now: self.scheduler.finish(ticket, Ending.DONE, now, request.output, timing))
            on_done()

        request.on_first_token, request.on_done = first_token, done
        self.placed += 1
        if ticket.lease.unload:
            server.unload(ticket.lease.unload.model.weights)
        server.send(request)


BASELINES: dict[str, type[Policy]] = {
    "round robin": RoundRobin,
    "least connections": LeastConnections,
    "prefix hashing": PrefixHashing,
    "loaded model first": LoadedFirst,
}
