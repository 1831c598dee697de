"""Random arrivals, cancels, faults and config swaps."""

import random
from collections import Counter

from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from corral_gateway.scheduling.breaker import FAILURE_THRESHOLD, Breaker
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.choices import lacks_servers
from corral_gateway.scheduling.fleet import HostConfig
from corral_gateway.scheduling.loaded_models import LoadedModel
from corral_gateway.scheduling.prefix import Prefix
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import Timing
from corral_gateway.scheduling.ticket import Denial, Ending, Plan, Ticket, peer_ticket

MODELS = "xyz"
LOAD_OPTIONS = ((), (("num_gpu", 8),))


class Request(Ticket):
    """A client's ticket, with the `name` of its plan."""

    name: tuple = ()


class Chaos:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.scheduler, self.now = Scheduler(), 0.0
        self.names = [str(number) for number in range(rng.choice([1, 2, 3, 12]))]
        self.waiting, self.running, self.plans = [], [], {}
        self.swap_config()

    def take(self, decided):
        for ticket in decided:
            assert (ticket.lease is None) != (ticket.denial is None)
            if not ticket.background:
                self.waiting.remove(ticket)  # which also shows that none is decided twice
            if ticket.lease:
                server_model = ticket.lease.candidate.server_model
                self.running.append(ticket)
                candidate, context = ticket.lease.candidate, ticket.lease.context
                if (
                    context
                    and not candidate.fixed
                    and server_model.host.config.loads
                    and ticket.lease.num_ctx
                ):
                    assert context >= min(max(ticket.context, candidate.floor), candidate.most)
                assert server_model.host.config.up
                assert not server_model.host.config.drain
                here = sum(other.lease.candidate.server_model is server_model for other in self.running)
                if server_model.slots.declared:
                    assert here <= server_model.parallel + server_model.slots.ahead
                else:
                    assert here <= server_model.slots.limit

    def swap_config(self):
        rng, scheduler = self.rng, self.scheduler
        names, server_models = (
            rng.sample(self.names, rng.randint(max(1, len(self.names) - 2), len(self.names))),
            [],
        )
        for name in names:
            config = HostConfig(
                up=rng.random() < 0.9,
                drain=rng.random() < 0.1,
                max_loaded=rng.choice([None, 1, 2]),
                loads=name != "2",
            )
            host, parallel = scheduler.set_host(name, config), rng.choice([1, 2, 3, None, None])
            ahead = rng.choice([0, 3]) if parallel == 1 else 0
            server_models += [
                scheduler.server_model(host, model, parallel, ahead=ahead)
                for model in MODELS
                if rng.random() < 0.9
            ]
        scheduler.keep_only(names, server_models)
        for model in MODELS:
            for load_options in LOAD_OPTIONS:
                backends = tuple(
                    tuple(
                        Candidate(
                            server_model,
                            load_options,
                            8192 if load_options else None,
                            rng.choice([0, 0, 1]),
                            fixed=bool(load_options),
                            floor=rng.choice([0, 0, 0, 6000]),
                        )
                        for server_model in server_models
                        if server_model.model.weights == wanted
                    )
                    for wanted in dict.fromkeys([model, rng.choice(MODELS)])
                )
                self.plans[model, load_options] = Plan(
                    model, tuple(filter(None, backends)), 20, rng.choice([0, 10])
                )
        self.take(scheduler.replan(lambda ticket: self.plans[ticket.name], self.now))

    def arrive(self):
        name = self.rng.choice(MODELS), LOAD_OPTIONS[self.rng.random() < 0.1]
        prompt = random.Random(self.rng.randrange(4)).randbytes(self.rng.choice([10, 1000, 20_000]))
        ticket = Request(self.plans[name], Prefix(prompt), len(prompt) / 4, 100)
        ticket.context = self.rng.choice([1, 1, 1, 4]) * len(prompt) // 3
        ticket.name = name
        ticket.caller, ticket.priority = self.rng.choice([("ann", 0), ("bob", 0), ("batch", 2)])
        ticket.may_park = ticket.caller != "bob"
        self.waiting.append(ticket)
        self.take(self.scheduler.submit(ticket, self.now))

    def cancel(self):
        if tickets := self.rng.choice([self.waiting, self.running]):
            ticket = tickets.pop(self.rng.randrange(len(tickets)))
            self.take(self.scheduler.finish(ticket, Ending.NEUTRAL, self.now))
            assert self.scheduler.finish(ticket, Ending.NEUTRAL, self.now) == []

    def complete(self, first=False):
        if self.running:
            ticket = self.running.pop(0 if first else self.rng.randrange(len(self.running)))
            self.scheduler.started(ticket, self.now)
            timing = self.rng.choice([Timing(), Timing(2, 0.5, 3), Timing(0, 0.1, 0.2, 9, 0.5)])
            ticket.lease.unloads = self.rng.random() < 0.05
            self.take(self.scheduler.finish(ticket, Ending.DONE, self.now, 50, timing))

    def interrupt_one(self):
        """Moves a running request back among the waiting, with its current plan."""
        if not (requests := [ticket for ticket in self.running if isinstance(ticket, Request)]):
            return None
        ticket = self.rng.choice(requests)
        self.running.remove(ticket)
        self.waiting.append(ticket)
        ticket.plan = self.plans[ticket.name]
        return ticket

    def fail(self):
        if ticket := self.interrupt_one():
            self.take(self.scheduler.retry(ticket, self.rng.choice(list(Ending)[1:]), self.now))

    def yield_to_peer(self):
        if ticket := self.interrupt_one():
            placeholder, decided = self.scheduler.yield_to_peer(ticket, self.now)
            self.running.append(placeholder)
            self.take(decided)

    def peer_takes(self):
        if server_models := [
            server_model
            for host in self.scheduler.hosts.values()
            for server_model in host.server_models.values()
        ]:
            server_model = self.rng.choice(server_models)
            self.running.append(ticket := peer_ticket())
            evicts = self.rng.choice([None, *server_model.host.server_models.values()])
            self.scheduler.adopt(
                ticket, Candidate(server_model, self.rng.choice(LOAD_OPTIONS)), evicts, self.now
            )

    def probe(self):
        host = self.rng.choice(list(self.scheduler.hosts.values()))
        seen = {
            server_model: LoadedModel(self.rng.choice([4096, 8192]), gpu_share=self.rng.choice([1, 1, 0.5]))
            for server_model in host.server_models.values()
            if self.rng.random() < 0.5
        }
        self.take(self.scheduler.observe(host, seen, self.now - self.rng.random(), self.now))

    def tick(self):
        self.take(self.scheduler.tick(self.now))
        overdue = [ticket for ticket in self.scheduler.queues.parked if self.now - ticket.arrived > 30]
        self.take(self.scheduler.deny(overdue, Denial.UNAVAILABLE, self.now))

    def check_books(self):
        hosts = self.scheduler.hosts.values()
        runners = [runner for host in hosts for runner in host.runners.values()]
        assert {slot for runner in runners for slot in runner.busy} == {t.lease.slot for t in self.running}
        assert all(
            runner.idle_heads == Counter(s.prompt.prefix.head for s in runner.idle) for runner in runners
        )
        for server_model in (found for host in hosts for found in host.server_models.values()):
            runner = server_model.host.runners.get(server_model.model)
            assert server_model.slots.trials <= set(runner.busy if runner else ())
        assert sum(host.running for host in hosts) == len(self.running)
        queues = self.scheduler.queues
        assert Counter(queues) == Counter([*queues.by_ticket, *queues.parked]) == Counter(self.waiting)
        assert all(ticket.may_park and lacks_servers(ticket) for ticket in queues.parked)
        assert self.scheduler.queues.lengths == Counter(ticket.plan.queue_name for ticket in self.waiting)
        assert all(runner.claim is None or runner.claim in self.waiting for runner in runners)


@settings(max_examples=120, phases=[Phase.explicit, Phase.generate])
@given(st.integers(0, 2**32))
@example(206438)  # an idle runner is claimed by a request past the lookahead
def test_no_slot_leaks_or_is_oversold_and_nothing_waits_for_ever(seed):
    chaos = Chaos(seed)
    events = {"arrive": 10, "complete": 6, "cancel": 1, "fail": 2, "probe": 2, "tick": 2, "swap_config": 0.3}
    events |= {"yield_to_peer": 1, "peer_takes": 1}
    for name in chaos.rng.choices(list(events), list(events.values()), k=200):
        chaos.now += chaos.rng.expovariate(2)
        getattr(chaos, name)()
        chaos.check_books()

    # Those that wait now are served although newer requests never stop coming.
    old = set(chaos.waiting)
    for _ in range(3000):
        if not old & set(chaos.waiting):
            break
        chaos.now += 1
        chaos.arrive()
        chaos.complete(first=True)
        chaos.tick()
    assert not old & set(chaos.waiting)

    for _ in range(3000):
        if not (chaos.waiting or chaos.running):
            break
        chaos.now += 1
        chaos.complete()
        chaos.tick()
    chaos.check_books()
    assert (chaos.waiting, chaos.running, chaos.scheduler.queues.lengths) == ([], [], {})


@given(st.integers(0, 60_000), st.integers(1, 60_000), st.integers(1, 60_000))
def test_prefixes_know_what_they_share_to_within_a_block(common, first, second):
    start = random.Random(common).randbytes(common)
    one, other = Prefix(start + b"a" * first), Prefix(start + b"b" * second)
    assert one.shared(other) == other.shared(one)
    assert abs(one.shared(other) - common) <= max(128, common / 15)


@given(st.lists(st.tuples(st.floats(0, 100), st.booleans())))
def test_a_breaker_opens_only_after_failures_in_a_row_and_never_for_good(events):
    breaker, now, in_a_row = Breaker(), 0.0, 0
    for pause, fails in events:
        now += pause
        in_a_row = in_a_row + 1 if fails else 0
        breaker.failed(now) if fails else breaker.succeeded()
        assert breaker.allows(now) or in_a_row >= FAILURE_THRESHOLD
        assert in_a_row != FAILURE_THRESHOLD or not breaker.allows(now)
        assert breaker.allows(now + 121)
