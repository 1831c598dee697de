"""A simulated Ollama. tests/benchmarks/test_simulator_contract.py holds it to the real one."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from benchmarks.fleet.clock import Clock

KEEP_ALIVE = 300.0


@dataclass(eq=False)
class Request:
    model: str
    chat: int  # the prompts of one chat extend each other, and share nothing with another's
    prompt: int  # tokens
    output: int
    on_first_token: Callable[[], None] = lambda: None
    on_done: Callable[[], None] = lambda: None
    # Filled in by the server.
    loaded: bool = False  # it caused a load
    load_seconds: float = 0.0
    cached: int = 0
    prompt_seconds: float = 0.0
    output_seconds: float = 0.0


@dataclass(eq=False)
class _Slot:
    chat: int | None = None
    tokens: int = 0
    busy: bool = False


@dataclass(eq=False)
class _Runner:
    slots: list[_Slot]
    waiting: deque[Request] = field(default_factory=deque)
    ready: bool = False
    users: int = 0
    idle_since: float = 0.0


@dataclass(eq=False)
class Server:
    clock: Clock
    load_seconds: Mapping[str, float]
    read_rate: float = 2000
    write_rate: float = 50
    most_models: int = 2
    parallel: int = 2
    runners: dict[str, _Runner] = field(default_factory=dict)
    pending: deque[Request] = field(default_factory=deque)  # requests that need a load
    open_requests: int = 0
    loads: int = 0
    _loading: bool = False
    _victim: str | None = None  # the busy model that a pending load waits for

    def loaded(self) -> list[str]:
        """The loaded models. Like /api/ps, it leaves out one that is loading."""
        self._expire()
        return [model for model, runner in self.runners.items() if runner.ready]

    def unload(self, model: str) -> None:
        if model in self.runners and not self.runners[model].users:
            del self.runners[model]

    def send(self, request: Request) -> None:
        self._expire()
        self.open_requests += 1
        # A loaded model takes requests even while a swap waits for it, which can starve that swap.
        if request.model in self.runners:
            self._join(request)
        else:
            self.pending.append(request)
            self._swap()

    def _expire(self) -> None:
        for model, runner in [*self.runners.items()]:
            if self.clock.now > runner.idle_since + KEEP_ALIVE:
                self.unload(model)

    def _swap(self) -> None:
        while self.pending and not self._loading:
            if self.pending[0].model in self.runners:
                self._join(self.pending.popleft())
            elif len(self.runners) < self.most_models:
                self._load(self.pending.popleft())
            else:
                if self._victim not in self.runners:
                    # The victim is an idle model first, then by its path: not the least recently used.
                    self._victim = min(self.runners, key=lambda model: (self.runners[model].users > 0, model))
                if self.runners[self._victim].users:
                    return
                del self.runners[self._victim]
                self._victim = None

    def _load(self, request: Request) -> None:
        runner = self.runners[request.model] = _Runner([_Slot() for _ in range(self.parallel)])
        self._loading, self._victim = True, None
        self.loads += 1
        request.loaded, request.load_seconds = True, self.load_seconds[request.model]
        self._join(request)

        def ready() -> None:
            runner.ready, self._loading = True, False
            self._run(runner)
            self._swap()

        self.clock.after(request.load_seconds, ready)

    def _join(self, request: Request) -> None:
        runner = self.runners[request.model]
        runner.users += 1
        runner.waiting.append(request)
        self._run(runner)

    def _run(self, runner: _Runner) -> None:
        while runner.ready and runner.waiting and (free := [slot for slot in runner.slots if not slot.busy]):
            request = runner.waiting.popleft()
            # The slot is the one with the longest match, and else the first free slot, whatever it holds.
            self._start(runner, max(free, key=lambda slot: slot.chat == request.chat), request)

    def _start(self, runner: _Runner, slot: _Slot, request: Request) -> None:
        if request.prompt:
            request.cached = min(slot.tokens, request.prompt - 1) if slot.chat == request.chat else 0
            slot.chat, slot.tokens = request.chat, request.prompt + request.output
        slot.busy = True
        request.prompt_seconds = (request.prompt - request.cached) / self.read_rate
        request.output_seconds = request.output / self.write_rate

        def done() -> None:
            slot.busy = False
            runner.users -= 1
            runner.idle_since = self.clock.now
            self.open_requests -= 1
            self._run(runner)
            self._swap()
            request.on_done()

        self.clock.after(request.prompt_seconds, lambda: request.on_first_token())
        self.clock.after(request.prompt_seconds + request.output_seconds, done)
