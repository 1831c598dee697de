"""One try at one server: send the request, and pass the reply to the sink."""

from collections.abc import Awaitable, Callable, Mapping
from time import monotonic

from msgspec.structs import replace

from corral_gateway import limits
from corral_gateway.errors import ConnectionLost, GatewayError
from corral_gateway.inference.deadline import Deadline
from corral_gateway.inference.job import Job, Placement, Sink, timeouts_of
from corral_gateway.inference.keep_alive import WARM_SECONDS
from corral_gateway.inference.offload import offload
from corral_gateway.inventory.catalog import ServedModel, Target
from corral_gateway.inventory.servers import StoredModel
from corral_gateway.upstream.client import Upstream, UpstreamResponse
from corral_gateway.wire import operations
from corral_gateway.wire.body import Fields
from corral_gateway.wire.continuation import cut_answer
from corral_gateway.wire.continuation.base import CutAnswer
from corral_gateway.wire.continuation.templates import ModelFormat
from corral_gateway.wire.dialect import Cut, Destination, Outbound, Reply
from corral_gateway.wire.slices import encode_large
from corral_pool.snapshot import DEFAULT_THINK_LEVEL


def _keep_alive(job: Job, served_model: ServedModel, target: Target) -> float | None:
    """The `keep_alive` that takes the place of the client's, if any does."""
    seconds = served_model.route.keep_alive if served_model.route else None
    if target.server.endpoint.models and not job.caller.admin and target.is_warm:
        # The client's own value could unload a warm model.
        return seconds if seconds and not 0 < seconds < WARM_SECONDS else WARM_SECONDS
    return seconds


def unloads(job: Job, keep_alive: float | None) -> bool:
    """Whether the job's `keep_alive` is 0: the one that is given here, or else the client's."""
    return operations.asks_to_unload(job.operation, job.request) if keep_alive is None else keep_alive == 0


def _model_format(model: StoredModel) -> ModelFormat:
    can, longest = model.capabilities, model.parameters.get("num_predict")
    limit = longest if isinstance(longest, int) else None
    engine = model.engine.name if model.engine else None
    return ModelFormat(
        "completion" in can, "thinking" in can, model.template, model.has_parser, limit, engine
    )


class Attempt:
    __slots__ = (
        "_continues",
        "_cut_answer",
        "_deadline",
        "_job",
        "_served_model",
        "_sink",
        "_to",
        "first_byte",
        "keep_alive",
        "placement",
        "reply",
        "translates",
    )

    def __init__(
        self,
        job: Job,
        served_model: ServedModel,
        placement: Placement,
        sink: Sink,
        deadline: Deadline,
        continues: "tuple[Attempt, Reply] | None" = None,
    ) -> None:
        """If this is to get an answer's rest, `continues` has the attempt that stopped, and its reader."""
        self._job, self._served_model, self._sink, self._deadline = job, served_model, sink, deadline
        self.placement = placement
        self.reply: Reply | None = None  # None while the server has done no work
        self._continues = continues
        self._cut_answer: CutAnswer | None = None  # from `pause`, until the next attempt takes it
        self.first_byte: float | None = None  # when the sink's stream began
        self.translates = False  # as the server is known to lack the client's route
        self.keep_alive = _keep_alive(job, served_model, placement.target)

    @property
    def unloads(self) -> bool:
        """Whether the server is told to unload the model once it has answered."""
        return (
            unloads(self._job, self.keep_alive) and self.placement.target.server.endpoint.protocol == "Ollama"
        )

    async def run(
        self,
        upstream: Upstream,
        on_first_byte: Callable[[float], None],
        num_ctx: int | None = None,
        cut: Cut | None = None,
        see_context: Callable[[], Awaitable[int | None]] | None = None,
    ) -> bytes:
        """Returns the part of the reply that the sink has not had.

        `see_context` finds the context that runs, once the server's reply has shown that the model is loaded.
        """
        job, target = self._job, self.placement.target
        operation, request, server, headers = job.operation, job.request, target.server, job.upstream_headers
        if job.trace is not None:
            headers = job.trace.attempting(job, self.placement)
        needs = operation.needs
        if needs and server.is_ollama and needs not in (target.model.capabilities or [needs]):
            raise GatewayError(400, f'"{request.model}" does not support {needs}')
        self._to = self._destination(num_ctx, cut)
        if self._continues is not None:
            outbound = await self._continuation(*self._continues, upstream, headers)
        elif operations.only_relays(operation, self._to):
            outbound = operations.outbound(operation, request, self._to)
        else:
            outbound = await offload(request.weight, operations.outbound, operation, request, self._to)
        if isinstance(outbound, bytes):
            return outbound
        self.reply = reply = outbound.reply
        try:
            response = await upstream.post(
                server, outbound.path, outbound.pieces, headers, outbound.content_type
            )
        except GatewayError:
            self.reply = None
            raise
        del outbound  # a second copy of the body, which a long answer would keep
        try:
            if response.status != 200:
                self.reply = None
                raise await response.error(target.model.name, request.model)
            if see_context is not None:
                self.placement = replace(self.placement, context=await see_context())
            # Ollama answers a load call with one plain object, even when asked to stream.
            if request.stream and response.streams:
                reply.begin(response.content_type, None if cut else self.placement.context)
                return await self._pump(response, reply, on_first_byte)
            body = await response.read_all(limits.UPSTREAM_REPLY_BYTES)
            return await offload(len(body), self._read_plain, reply, body)
        finally:
            response.close()

    def _read_plain(self, reply: Reply, body: bytes) -> bytes:
        body = reply.plain(body)
        self._sink.check(body)
        return body

    async def pause(self, reply: Reply) -> None:
        """Takes what `reply` has read as the start of this attempt's answer. Raises CannotResume."""
        self._cut_answer = await offload(self._job.request.weight, self._read_cut_answer, reply)

    def _read_cut_answer(self, reply: Reply) -> CutAnswer:
        original = operations.outbound(self._job.operation, self._job.request, self._to)
        assert isinstance(original, Outbound)
        return cut_answer(original, reply, self._format)

    @property
    def _format(self) -> ModelFormat:
        return _model_format(self.placement.target.model)

    async def _continuation(
        self, stopped: "Attempt", reply: Reply, upstream: Upstream, headers: Mapping[str, str]
    ) -> Outbound | bytes:
        target = self.placement.target
        names = target.model.name, self._job.request.model

        async def ask(path: str, fields: Fields) -> bytes:
            size = self._job.request.size
            body = await offload(size, encode_large, fields, size)
            return await upstream.call(target.server, path, body, headers, names)

        # The answer holds a copy of the body, so the stopped attempt lets go of it.
        answer, stopped._cut_answer = stopped._cut_answer, None
        if answer is None or (stopped._to, stopped._format) != (self._to, self._format):
            answer = await offload(self._job.request.weight, self._read_cut_answer, reply)
        outbound = await answer.continuation(ask)
        if isinstance(outbound, bytes):
            self.first_byte = monotonic()
        return outbound

    def _destination(self, num_ctx: int | None, cut: Cut | None) -> Destination:
        job, target, route = self._job, self.placement.target, self._served_model.route
        server, options = target.server, target.backend.options
        if num_ctx and server.is_ollama:
            options = options | {"num_ctx": num_ctx}
        keep_alive, think_level = self.keep_alive, route.think_level if route else DEFAULT_THINK_LEVEL
        self.translates = server.missing_routes.get(job.operation.path, 0.0) > self.placement.at
        protocol, model = server.endpoint.protocol, target.model
        return Destination(
            model.name, protocol, options, keep_alive, think_level, self.translates, model.capabilities, cut
        )

    async def _pump(
        self, response: UpstreamResponse, reply: Reply, on_first_byte: Callable[[float], None]
    ) -> bytes:
        sink, deadline = self._sink, self._deadline
        out, has_started = b"", False

        def take(data: bytes) -> bool:
            """The fast path, which passes most chunks on without waking the task. Others stay in `out`."""
            nonlocal out
            deadline.heard = True
            out = reply.feed(data)
            goes_on = not reply.finished and reply.failure is None
            if goes_on and (not out or (has_started and sink.write_now(out))):
                return True
            deadline.paused = True  # at once: the reply counts `out` as sent
            return False

        while True:
            if has_ended := not await response.pipe(take):
                out = reply.end()
            deadline.paused = True
            if out and not has_started and len(out) == reply.keep_alive_size:
                # Comments are no part of the answer, so its deadline runs on and another server may give it.
                if reply.failure is None and not has_ended:
                    await sink.keep_alive(self.placement, out)
                out = b""
            if (out or reply.held) and not has_started:
                has_started, self.first_byte = True, monotonic()
                on_first_byte(self.first_byte)
                deadline.expect_chunks(timeouts_of(self._served_model).idle)
                sink.start(self.placement, reply.raw_type)
            if reply.finished:
                await response.finish()
                return out
            if out:
                await sink.write(out)
            deadline.paused, deadline.heard = False, True
            if reply.failure is not None:
                raise reply.error()
            if has_ended and reply.usage.repeating:
                raise GatewayError(502, "the model kept repeating itself, and the server gave up")
            if has_ended:
                raise ConnectionLost(502, "its answer ended early")
