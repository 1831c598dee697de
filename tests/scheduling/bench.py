"""A scheduler with a hand-turned clock."""

import math
import random

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fleet import HostConfig
from corral_gateway.scheduling.loaded_models import LoadedModel
from corral_gateway.scheduling.matching import TICK
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Ending, Plan, Ticket


class Bench:
    def __init__(self, *hosts, parallel=1, ahead=0, **config):
        self.scheduler, self.now, self.parallel = Scheduler(), 1000.0, parallel
        self.hosts = {name: self.scheduler.set_host(name, HostConfig(**config)) for name in hosts}
        self.ahead, self.preloads = ahead, []
        self._plans = {}

    def server_model(self, host, model="m"):
        return self.scheduler.server_model(self.hosts[host], model, self.parallel, ahead=self.ahead)

    def plan(self, model="m", priorities=None, contexts=None, floor=0, **fields):
        """`contexts` fixes the context on those hosts, as a route does. `floor` is a client's `num_ctx`."""
        candidates = tuple(
            Candidate(
                self.server_model(name, model),
                (),
                (contexts or {}).get(name),
                (priorities or {}).get(name, 0),
                fixed=name in (contexts or {}),
                floor=floor,
            )
            for name in self.hosts
        )
        return Plan(model, (candidates,), **fields)

    def sees(self, host, *models, **loaded):
        self.now += 0.001
        seen = {self.server_model(host, model): LoadedModel(**loaded) for model in models}
        self._note(self.scheduler.observe(self.hosts[host], seen, self.now, self.now))

    def ask(self, plan="m", prompt=b"hello", max_output=math.inf, **fields):
        if isinstance(plan, str):
            plan = self._plans.setdefault(plan, self.plan(plan))
        self.now += 0.001
        ticket = Ticket(
            plan, Prefix(prompt), len(prompt) / 4, max_output, **{"context": len(prompt) // 3} | fields
        )
        self._note(self.scheduler.submit(ticket, self.now))
        return ticket

    def starts(self, *tickets):
        for ticket in tickets:
            self.scheduler.started(ticket, self.now)

    def done(self, ticket, tokens=0, **timing):
        """Returns where it ran."""
        host = where(ticket)
        timing = Timing(**timing) if timing else None
        self._note(self.scheduler.finish(ticket, Ending.DONE, self.now, tokens, timing))
        return host

    def warm(self, host, model):
        """Returns the load that this starts, if any."""
        server_model = self.server_model(host, model)
        server_model.warm = True
        return next(iter(self.scheduler.warm(Candidate(server_model), self.now)), None)

    def fails(self, ticket, ending=Ending.FAILED):
        self._note(self.scheduler.retry(ticket, ending, self.now))

    def wait(self, seconds):
        for _ in range(math.ceil(seconds / TICK)):
            self.now += TICK
            self._note(self.scheduler.tick(self.now))

    def _note(self, decided):
        self.preloads += [ticket for ticket in decided if ticket.background]


def text(seed, size=8000):
    return random.Random(seed).randbytes(size)


def warm_bench(*hosts, **options):
    bench = Bench(*hosts, **options)
    for host in hosts:
        bench.sees(host, "m")
    return bench


def where(ticket):
    return ticket.lease and ticket.lease.candidate.server_model.host.name
