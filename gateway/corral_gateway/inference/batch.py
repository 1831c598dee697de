"""Running a large embedding batch as parts, each a job of its own, on the servers that hold one model."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable
from contextlib import suppress
from operator import attrgetter
from time import monotonic

from msgspec import Raw
from msgspec.structs import replace

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.inference import quarantine
from corral_gateway.inference.attempt import unloads
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import Job, Outcome, Part, Placement, Sink
from corral_gateway.inference.offload import offload
from corral_gateway.inference.part_sizes import FEWEST_TOKENS, next_part
from corral_gateway.inference.plans import JobTicket, targets_of
from corral_gateway.inference.routing import common_source
from corral_gateway.inference.run import Run
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.wire import batches
from corral_gateway.wire.dialect import Operation, ParsedRequest

_NO_ROOM = ("queue_full", "queue_timeout")


async def split(ticket: JobTicket, dispatcher: Dispatcher) -> "Batch | None":
    """The job as a batch of parts. None if it is better sent whole, or must be."""
    job, tokens = ticket.job, ticket.tokens
    if tokens < 2 * FEWEST_TOKENS or not batches.is_list(job.operation, job.request):
        return None
    route = job.served_model.route
    if unloads(job, route.keep_alive if route else None):
        return None  # each part would unload the model
    if next_part(tokens, dispatcher.preferred(ticket)).tokens >= tokens:
        return None
    source = common_source(targets_of(ticket.plan))
    if source is None:
        return None
    texts, digest = await offload(job.request.size, _read_texts, job.request)
    if len(texts) < 2:
        return None
    ticket.source = source
    return Batch(ticket, Part(source, digest), texts, dispatcher)


def _read_texts(request: ParsedRequest) -> tuple[list[Raw], bytes]:
    return batches.texts_of(request), quarantine.digest(request.prompt)


class _PartSink(Sink):
    """Keeps how one part is doing, and wakes its batch when that changes."""

    def __init__(self, operation: Operation, start: int, end: int, changed: asyncio.Event) -> None:
        self._operation, self._changed = operation, changed
        self.span = start, end  # of the batch's texts
        self.is_alone = False  # no other part ran when it began
        self.placement: Placement | None = None
        self.reply: batches.PartReply | None = None
        self.size = 0
        self.outcome: Outcome | None = None

    def placed(self, placement: Placement) -> None:
        self.placement = placement
        self._changed.set()

    def check(self, body: bytes) -> None:
        self.reply = batches.read_part(self._operation, body, self.span[1] - self.span[0])
        self.size = len(body)

    def finish(self, outcome: Outcome) -> None:
        self.outcome = replace(outcome, tail=b"", waited=outcome.waited if self.is_alone else 0.0)


class Batch:
    """One run of a batch. Only one new part waits at a time, so that it takes one place in the queue."""

    def __init__(self, ticket: JobTicket, part: Part, texts: list[Raw], dispatcher: Dispatcher) -> None:
        """`ticket` is that of the whole, and is never submitted. `part` is what all its parts share."""
        self._ticket, self._part, self._texts, self._dispatcher = ticket, part, texts, dispatcher
        self._unsent = [(0, len(texts))]  # a heap of spans
        self._unsent_bytes = sum(map(len, texts))
        self._tokens_per_byte = ticket.tokens / self._unsent_bytes
        self._running: dict[asyncio.Task[None], _PartSink] = {}
        self._answered: dict[_PartSink, LiveServer] = {}
        self._reply_bytes = 0
        self._has_room = True  # false from when the queue turns a part away until another has ended
        self._changed = asyncio.Event()

    async def run(
        self, run: Run, run_part: Callable[[Job, Sink], Awaitable[Outcome]], inventory: Inventory
    ) -> bytes:
        """The whole reply, or raises the error of the first part that fails for good. Fills `run.parts`."""
        began = monotonic()
        try:
            while self._unsent or self._running:
                self._start_part(run_part)
                await self._changed.wait()
                self._changed.clear()
                for task in [task for task in self._running if task.done()]:
                    self._end_part(task, run)
                self._show_progress(run)
                if not (self._unsent or self._running):
                    await self._confirm_source(inventory)
        finally:
            await self._cancel_parts(run)
        replies = [sink.reply for sink in sorted(self._answered, key=attrgetter("span")) if sink.reply]
        return await offload(
            self._reply_bytes, batches.joined, run.job.operation, replies, monotonic() - began
        )

    def _show_progress(self, run: Run) -> None:
        """Tells the batch's sink where one of its parts runs, or that none does."""
        if placement := next((sink.placement for sink in self._running.values() if sink.placement), None):
            run.sink.placed(placement)
        else:
            run.sink.waiting(run.job.served_model)

    def _start_part(self, run_part: Callable[[Job, Sink], Awaitable[Outcome]]) -> None:
        """Starts the next part, if there is one and a server is left for it."""
        job, running = self._ticket.job, self._running
        may_wait = not running or (self._has_room and all(sink.placement for sink in running.values()))
        if not (self._unsent and may_wait):
            return
        tokens, servers = next_part(self._unsent_tokens, self._dispatcher.preferred(self._ticket))
        if len(running) >= servers:
            return
        start, end = self._take(tokens)
        sink = _PartSink(job.operation, start, end, self._changed)
        sink.is_alone = not running
        part = replace(
            job,
            request=batches.part_of(job.operation, job.request, self._texts[start:end]),
            trace=job.trace and job.trace.branch(),
            part=replace(self._part, tokens_after=self._unsent_tokens),
        )
        task = asyncio.create_task(_until_cancelled(run_part, part, sink))
        task.add_done_callback(lambda _: self._changed.set())
        running[task] = sink

    @property
    def _unsent_tokens(self) -> float:
        return self._unsent_bytes * self._tokens_per_byte

    def _take(self, tokens: float) -> tuple[int, int]:
        """The span of the next unsent texts that have about this many tokens; at least one."""
        start, last = heapq.heappop(self._unsent)
        end, size, wanted = start + 1, len(self._texts[start]), tokens / self._tokens_per_byte
        while end < last and size + len(self._texts[end]) / 2 <= wanted:
            end, size = end + 1, size + len(self._texts[end])
        if end < last:
            heapq.heappush(self._unsent, (end, last))
        self._unsent_bytes -= size
        return start, end

    def _put_back(self, span: tuple[int, int]) -> None:
        heapq.heappush(self._unsent, span)
        self._unsent_bytes += sum(map(len, self._texts[span[0] : span[1]]))

    async def _confirm_source(self, inventory: Inventory) -> None:
        """Takes back the parts of each server whose model has changed, as no reply says which one ran."""
        await inventory.list_again({*self._answered.values()})
        for sink, server in [*self._answered.items()]:
            if self._part.source.was_replaced_on(server):
                del self._answered[sink]
                self._reply_bytes -= sink.size
                self._put_back(sink.span)

    def _end_part(self, task: asyncio.Task[None], run: Run) -> None:
        sink = self._running.pop(task)
        task.result()
        outcome = sink.outcome
        assert outcome is not None
        run.parts.append(outcome)
        if outcome.error is None:
            assert sink.reply is not None and outcome.placement is not None
            self._answered[sink], self._has_room = outcome.placement.target.server, True
            self._reply_bytes += sink.size
            if self._reply_bytes > limits.UPSTREAM_REPLY_BYTES:
                raise GatewayError(502, f"the reply is larger than {limits.UPSTREAM_REPLY_BYTES >> 20} MiB")
        elif outcome.error.cause in _NO_ROOM and (self._running or not sink.is_alone):
            # Its own batch may have filled the slots, which is no reason to refuse that.
            self._put_back(sink.span)
            self._has_room = False
        else:
            self._dispatcher.preferred(self._ticket)  # which brings its plan up to date
            is_replaced = self._ticket.served_model.targets and not self._ticket.plan.backends
            raise _changed_error(run.job) if is_replaced else outcome.error

    async def _cancel_parts(self, run: Run) -> None:
        """Stops the parts that still run, and waits until each has given its slot back."""
        running, self._running = self._running, {}
        for task in running:
            task.cancel()
        if running:
            await asyncio.wait(running)
            # The last outcome stays that of the part that failed.
            run.parts[:0] = [sink.outcome for sink in running.values() if sink.outcome]


async def _until_cancelled(run_part: Callable[[Job, Sink], Awaitable[Outcome]], job: Job, sink: Sink) -> None:
    # A cancelled task keeps its traceback, whose frames would lead back to the task.
    with suppress(asyncio.CancelledError):
        await run_part(job, sink)


def _changed_error(job: Job) -> GatewayError:
    message = f"model '{job.request.model}' changed while the batch ran, and its vectors would not compare"
    return GatewayError(503, message, retry_after=1, cause="unavailable")
