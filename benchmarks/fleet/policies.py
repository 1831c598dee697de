"""The baselines: ways to choose a server that send at once, and let the server queue."""

import itertools
import math
import random
from collections.abc import Sequence

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.server import Request, Server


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
    """Picks the model's least busy runner, and adds one when all queue.

    It knows each server's slots and room, and at once what is loaded.
    """

    most_queued = 2  # the best of 0, 1, 2, 4 and 8 on the tuning seeds

    def choose(self, request: Request) -> Server:
        queued = self.queued(request.model)
        best = min(queued, key=lambda server: (queued[server], self.rng.random()), default=None)
        others = [server for server in self.servers if server not in queued]
        if best is not None and (not others or queued[best] < self.most_queued):
            return best
        # Only a server with an idle model, or free memory, can load at once.
        free = [
            s
            for s in others
            if not s.pending and sum(r.users > 0 for r in s.runners.values()) < s.machine.most_models
        ]
        return self.least_busy(free or others) if free or best is None else best

    def queued(self, model: str) -> dict[Server, int]:
        """For each server that has or will load the model, its requests less its slots."""
        queued = {}
        for server in self.servers:
            runner = server.runners.get(model)
            users = runner.users if runner else 0
            if server.pending:
                users += sum(request.model == model for request in server.pending)
            if runner or users:
                queued[server] = users - server.machine.slots(model)
        return queued


class LongestPrefix(LoadedFirst):
    """Returns to the server that was last sent the prompt's longest known start, unless that is busier.

    Otherwise it is `LoadedFirst`, but adds a runner as soon as all slots are taken.
    """

    # These two gave the lowest means on the generator's tuning seeds, and on the Mooncake trace.
    most_queued = 0
    tokens_per_place = 8000  # for so many known tokens it accepts a queue that is longer by one
    least_share = 0.1  # of the prompt, for a start to count

    def __init__(self, clock: Clock, servers: Sequence[Server], rng: random.Random) -> None:
        super().__init__(clock, servers, rng)
        self._sent: dict[tuple[str, int], Server] = {}  # by model and segment

    def choose(self, request: Request) -> Server:
        last, known = None, 0
        for number, tokens in request.prompt:
            if (request.model, number) not in self._sent:
                break
            last, known = self._sent[request.model, number], known + tokens
        chosen = super().choose(request)
        queued = self.queued(request.model) if known > self.least_share * request.tokens else {}
        if last is not None and last in queued:
            # A free slot is as good as any other, and so is one that a load would add.
            elsewhere = max(queued.get(chosen, -1), -1)
            if queued[last] <= elsewhere + known // self.tokens_per_place:
                chosen = last
        for number, _ in request.prompt:
            self._sent[request.model, number] = chosen
        return chosen


BASELINES: dict[str, type[Policy]] = {
    "round robin": RoundRobin,
    "least connections": LeastConnections,
    "prefix hashing": PrefixHashing,
    "loaded model first": LoadedFirst,
    "longest prefix": LongestPrefix,
}
# Those that sustain the most, which decide how heavy a case or how small a pool may be.
STRONGEST = {name: BASELINES[name] for name in ("longest prefix", "loaded model first", "least connections")}
