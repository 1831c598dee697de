"""The workloads, each with the place that a person would give to each of its clients."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from benchmarks.fleet.server import EMBEDDER, Machine, Request
from benchmarks.fleet.workloads import EMBEDDINGS, ONE_OFF, TITLED, Step, Workload
from benchmarks.throughput import client
from benchmarks.throughput.sites import ByHand, Group

_LOAD_SECONDS = 1.5
_STEADY_MODELS = ("one", "two", "three", "four")
PAIR = Group((Machine(parallel=1, most_models=1),) * 2, dict.fromkeys(("first", "second"), _LOAD_SECONDS))
FOUR = Group((Machine(parallel=4, slowdown=0.3),) * 4, dict.fromkeys(("chat", EMBEDDER), _LOAD_SECONDS))
ROOMY = Group(
    (Machine(parallel=1, most_models=3),) * 2, dict.fromkeys((*_STEADY_MODELS, "rare"), _LOAD_SECONDS)
)

_SHORT = replace(ONE_OFF, system_tokens=0, input_tokens=100, output_tokens=25)
_UNLOADING = replace(_SHORT, streams=False, unloads=True)
_LONG_CHAT = replace(TITLED, system_tokens=3000, output_tokens=25, pause=0.5, turns=3)
_WORDS = ("a", "of", "the", "pool", "model", "server", "answers", "question", "embeddings")


@dataclass(frozen=True)
class Figure:
    work: float  # more is better
    text: str


@dataclass(frozen=True)
class Worker:
    """A client that starts a new conversation as soon as its last has ended."""

    workload: Workload
    model: str
    place: int  # its server, by hand. Its requests for titles and tags go to the next
    start: float = 0.0  # as a share of the row's time
    rest: float = 0.0  # seconds between its conversations


@dataclass(frozen=True)
class Row:
    title: str
    group: Group
    run: Callable[[ByHand, Group, float], Awaitable[Figure]]  # the number is the seconds that clients work
    warm: str | None = None  # the model that is on all the group's servers at the start
    least_connections: bool = False  # it is measured too


@dataclass
class _Shift:
    """Workers on one site, until a set time."""

    site: ByHand
    group: Group
    seconds: float
    began: float = field(default_factory=time.monotonic)
    waits: list[float] = field(default_factory=list)  # for the first byte, of each turn that ended in time

    @property
    def is_over(self) -> bool:
        return time.monotonic() > self.began + self.seconds

    async def work(self, worker: Worker, rng: random.Random) -> None:
        await asyncio.sleep(worker.start * self.seconds)
        async with asyncio.TaskGroup() as asides:
            while not self.is_over:
                history: list[client.Message] = []
                for step in self.site.conversation(worker.workload, worker.model, rng):
                    await asyncio.sleep(step.pause)
                    wait = await self._send(step.request, worker.place, history)
                    if self.is_over:
                        return
                    self.waits.append(wait)
                    asides.create_task(self._send_aside(step.aside, worker.place + 1))
                await asyncio.sleep(worker.rest)

    async def _send_aside(self, steps: Sequence[Step], place: int) -> None:
        for step in steps:
            await self._send(step.request, place, [])

    async def _send(self, request: Request, place: int, history: list[client.Message]) -> float:
        with self.site.url(self.group, place) as url:
            if request.model == EMBEDDER:
                return await client.embed(self.site.http, url, EMBEDDER, [client.as_text(request.prompt)])
            return await client.chat(self.site.http, url, request, history)


def _working(*workers: Worker) -> Callable[[ByHand, Group, float], Awaitable[Figure]]:
    async def run(site: ByHand, group: Group, seconds: float) -> Figure:
        shift = _Shift(site, group, seconds)
        await asyncio.gather(*(shift.work(worker, random.Random(n)) for n, worker in enumerate(workers)))
        wait = f", first byte {statistics.fmean(shift.waits):.2f} s" if shift.waits else ""
        return Figure(len(shift.waits), f"{len(shift.waits)} answers{wait}")

    return run


def texts(count: int, words: tuple[int, int], seed: int = 1) -> list[str]:
    """Texts whose numbers of words lie between the two."""
    draw = random.Random(seed)
    return [" ".join(draw.choices(_WORDS, k=draw.randint(*words))) for _ in range(count)]


async def _embedding(site: ByHand, group: Group, batches: Sequence[list[str]]) -> Figure:
    """Sends all the batches at once. By hand, they go to each server in turn."""

    async def send(place: int, batch: list[str]) -> None:
        with site.url(group, place) as url:
            await client.embed(site.http, url, EMBEDDER, batch)

    began = time.monotonic()
    await asyncio.gather(*(send(*each) for each in enumerate(batches)))
    seconds = time.monotonic() - began
    return Figure(1 / seconds, f"{seconds:.2f} s")


ROWS = {
    "two-models": Row(
        "Two busy models, the second starting later; two servers that each fit one",
        PAIR,
        _working(*[Worker(_SHORT, "first", 0)] * 2, *[Worker(_SHORT, "second", 1, start=0.2)] * 2),
    ),
    "workers": Row(
        "Four workers; four warm servers with four slots that slow each other",
        FOUR,
        _working(*(Worker(_SHORT, "chat", place) for place in range(4))),
        warm="chat",
        least_connections=True,
    ),
    "embedder": Row(
        "Four workers with an embedding model, on those servers",
        FOUR,
        _working(*(Worker(EMBEDDINGS, EMBEDDER, place) for place in range(4))),
        warm=EMBEDDER,
    ),
    "batch": Row(
        "One batch of 400 texts; by hand it goes to one server",
        FOUR,
        lambda site, group, _: _embedding(site, group, [texts(400, (100, 200))]),
        warm=EMBEDDER,
    ),
    "burst": Row(
        "700 single embeddings at once",
        FOUR,
        lambda site, group, _: _embedding(site, group, [[text] for text in texts(700, (100, 200))]),
        warm=EMBEDDER,
    ),
    "unloading": Row(
        "A client with `keep_alive: 0` beside four busy models; two servers that each fit three",
        ROOMY,
        _working(
            Worker(_UNLOADING, "rare", 0, rest=2.0),
            *(Worker(_SHORT, model, n, start=0.1 * n, rest=0.2) for n, model in enumerate(_STEADY_MODELS)),
        ),
    ),
    "titles": Row(
        "Long chats with requests for titles and tags; two warm servers with one slot",
        PAIR,
        _working(Worker(_LONG_CHAT, "first", 0)),
        warm="first",
    ),
}
