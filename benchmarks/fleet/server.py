"""A simulated Ollama. tests/benchmarks/test_simulator_contract.py holds it to the real one."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from benchmarks.fleet.caches import PROFILES, RamCache, Slot, SlotCache
from benchmarks.fleet.clock import Clock
from benchmarks.fleet.processor import Processor
from benchmarks.fleet.prompts import Prompt, extended, length

KEEP_ALIVE = 300.0
WARM_LOAD = 0.02  # the `load_duration` of a request whose model is loaded, for which it holds no slot
EMBEDDER = "embedder"  # a model whose name starts so has one slot, no cache, and reads faster
_EMBEDDER_SPEED = 4


def _nothing() -> None:
    pass


@dataclass(eq=False, slots=True)
class Request:
    model: str
    prompt: Prompt = ()  # empty in a call that only loads the model
    output: int = 0  # tokens
    chat: int = 0  # what a balancer would hash to keep a conversation on one server
    streams: bool = True
    unloads: bool = False  # its `keep_alive` is 0
    linger: float = 0.0  # what a gateway has put in place of that 0
    on_first_token: Callable[[], None] = _nothing
    on_done: Callable[[], None] = _nothing
    tokens: int = field(init=False)  # in the prompt
    # Filled in by the server.
    arrived: float = 0.0
    loaded: bool = False  # it caused a load
    cached: int = 0
    load_seconds: float = 0.0  # with any wait for a swap
    prompt_seconds: float = 0.0
    output_seconds: float = 0.0
    total_seconds: float = 0.0  # only this has the wait for a slot

    def __post_init__(self) -> None:
        self.tokens = length(self.prompt)


@dataclass(frozen=True)
class Machine:
    """A server's hardware and settings."""

    speed: float = 1.0  # at 1, a request alone reads 2,000 tokens a second and writes 50
    parallel: int = 2
    most_models: int = 2
    slowdown: float = 0.0
    profile: str = "0.24"

    def reading(self, model: str, tokens: float) -> float:
        return tokens / (2000 * self.speed * (_EMBEDDER_SPEED if model.startswith(EMBEDDER) else 1))

    def writing(self, tokens: float) -> float:
        return tokens / (50 * self.speed)

    def slots(self, model: str) -> int:
        return 1 if model.startswith(EMBEDDER) else self.parallel


@dataclass(eq=False)
class _Runner:
    slots: list[Slot]
    cache: SlotCache
    waiting: deque[Request] = field(default_factory=deque)
    ready: bool = False
    users: int = 0
    keep_alive: float = KEEP_ALIVE
    expires: float = 0.0


class Server:
    def __init__(self, clock: Clock, load_seconds: Mapping[str, float], machine: Machine) -> None:
        self.clock, self.load_seconds, self.machine = clock, load_seconds, machine
        self.profile = PROFILES[machine.profile]
        self.runners: dict[str, _Runner] = {}
        self.pending: deque[Request] = deque()  # requests that need a load
        self.open_requests = 0
        self.loads = 0
        self._processor = Processor(clock, machine.slowdown)
        self._loading = False
        self._victim: str | None = None  # the busy model that a pending load waits for

    def loaded(self) -> dict[str, float]:
        """The loaded models, and when each expires. Like /api/ps, it leaves out one that is loading."""
        self._expire()
        return {model: runner.expires for model, runner in self.runners.items() if runner.ready}

    def unload(self, model: str) -> None:
        """Unloads the model, as soon as it is idle."""
        if runner := self.runners.get(model):
            runner.keep_alive, runner.expires = 0.0, self.clock.now
            self._expire()

    def send(self, request: Request) -> None:
        self._expire()
        self.open_requests += 1
        request.arrived = self.clock.now
        # A loaded model takes requests even while a swap waits for it, which can starve that swap.
        if request.model in self.runners:
            self._join(request)
        else:
            self.pending.append(request)
            self._swap()

    def _expire(self) -> None:
        for model, runner in [*self.runners.items()]:
            if not runner.users and self.clock.now >= runner.expires:
                del self.runners[model]

    def _swap(self) -> None:
        while self.pending and not self._loading:
            if self.pending[0].model in self.runners:
                self._join(self.pending.popleft())
            elif len(self.runners) < self.machine.most_models:
                self._load(self.pending.popleft())
            else:
                if self._victim not in self.runners:
                    self._victim = min(self.runners, key=self._eviction_order)
                if self.runners[self._victim].users:
                    return
                del self.runners[self._victim]
                self._victim = None

    def _eviction_order(self, model: str) -> tuple[bool, float, str]:
        """An idle model goes first, then by keep-alive and path: not the least recently used."""
        return self.runners[model].users > 0, self.runners[model].keep_alive, model

    def _load(self, request: Request) -> None:
        slots, kept = [Slot() for _ in range(self.machine.slots(request.model))], self.profile.kept_tokens
        runner = self.runners[request.model] = _Runner(slots, RamCache(kept) if kept else SlotCache())
        self._loading, self._victim = True, None
        self.loads += 1
        request.loaded = True
        self._join(request)

        def ready() -> None:
            now = self.clock.now
            runner.ready, runner.expires, self._loading = True, now + runner.keep_alive, False
            for waiting in runner.waiting:
                waiting.load_seconds = now - waiting.arrived
            self._run(runner)
            self._swap()

        self.clock.after(self.load_seconds[request.model], ready)

    def _join(self, request: Request) -> None:
        runner = self.runners[request.model]
        runner.users += 1
        if request.unloads:  # later requests that set no `keep_alive` leave it so
            runner.keep_alive = request.linger

        def ask_for_slot() -> None:
            request.load_seconds = self.clock.now - request.arrived
            runner.waiting.append(request)
            self._run(runner)

        self.clock.after(WARM_LOAD, ask_for_slot)

    def _run(self, runner: _Runner) -> None:
        while runner.ready and runner.waiting and (free := [slot for slot in runner.slots if not slot.busy]):
            request, slot = runner.waiting.popleft(), free[0]
            if request.prompt and not request.model.startswith(EMBEDDER):
                slot, cached = runner.cache.take(free, request.prompt, request.tokens)
                request.cached = min(cached, request.tokens - 1)
                slot.prompt = extended(request.prompt, request.output)
                slot.tokens = request.tokens + request.output
            self._start(runner, slot, request)

    def _start(self, runner: _Runner, slot: Slot, request: Request) -> None:
        clock, machine, began = self.clock, self.machine, self.clock.now
        slot.busy = True

        def write() -> None:
            request.prompt_seconds = clock.now - began
            self._processor.run(machine.writing(request.output), done)
            request.on_first_token()

        def done() -> None:
            now = clock.now
            request.output_seconds = now - began - request.prompt_seconds
            request.total_seconds = now - request.arrived
            slot.busy, slot.used_at = False, now
            runner.users -= 1
            if not runner.users:
                runner.expires = now + runner.keep_alive
            self.open_requests -= 1
            self._expire()
            self._run(runner)
            self._swap()
            request.on_done()

        self._processor.run(machine.reading(request.model, request.tokens - request.cached), write)
