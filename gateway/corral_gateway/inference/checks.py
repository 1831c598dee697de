"""Finding out whose fault a server's error reply was, with minimal requests of our own."""

import asyncio
import enum
import weakref
from collections.abc import Callable, Mapping

from msgspec import Raw

from corral_gateway.errors import GatewayError, Unsupported, UpstreamError
from corral_gateway.inference import failures
from corral_gateway.inference.job import Job
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.plans import TargetCandidate, candidate_of
from corral_gateway.scheduling.fleet import ServerModel
from corral_gateway.scheduling.ticket import Lease
from corral_gateway.wire import ollama
from corral_gateway.wire.body import Fields

# A job waits this long for a verdict. A later one still reaches the breakers and the quarantine.
_WAIT_SECONDS = 1.0
# After a crash it waits for a reload too, as its schema would crash the next server.
_SCHEMA_WAIT_SECONDS = 30.0
_LONGEST_SECONDS = 300.0
_SCHEMA_TOKENS = 64  # enough to get into most of a schema's grammar
_MOST_CHECKS = 256


class Verdict(enum.Enum):
    REQUEST = enum.auto()  # the server answers a minimal request
    SCHEMA = enum.auto()  # it does, but crashes on one with the job's schema
    OPTIONS = enum.auto()  # it does, but not with the job's context or load options
    SERVER = enum.auto()
    UNKNOWN = enum.auto()


class Checker:
    """Runs checks in the background. Jobs that would ask the same question share one."""

    def __init__(self, model_control: ModelControl) -> None:
        self._model_control = model_control
        self._checks: dict[object, asyncio.Task[Verdict]] = {}
        # One check at a time for a model on a server, or one that crashes it would fail the others.
        self._turns: weakref.WeakValueDictionary[ServerModel, asyncio.Lock] = weakref.WeakValueDictionary()

    async def verdict(
        self, job: Job, lease: Lease, schema: bytes, on_verdict: Callable[[Verdict], None]
    ) -> Verdict:
        """UNKNOWN if the check takes long, though `on_verdict` is called all the same."""
        candidate = candidate_of(lease)
        key = candidate.server_model, candidate.load_options, lease.num_ctx, job.operation.embeds, schema
        if (check := self._checks.get(key)) is None:
            if len(self._checks) >= _MOST_CHECKS:
                return Verdict.UNKNOWN
            work = self._check(lease, job.operation.embeds, schema, job.upstream_headers)
            check = self._checks[key] = asyncio.create_task(work)
            check.add_done_callback(lambda _: self._checks.pop(key))
        check.add_done_callback(lambda done: None if done.cancelled() else on_verdict(done.result()))
        await asyncio.wait([check], timeout=_SCHEMA_WAIT_SECONDS if schema else _WAIT_SECONDS)
        return check.result() if check.done() and not check.cancelled() else Verdict.UNKNOWN

    async def aclose(self) -> None:
        for check in self._checks.values():
            check.cancel()
        await asyncio.gather(*self._checks.values(), return_exceptions=True)

    async def _check(self, lease: Lease, embeds: bool, schema: bytes, headers: Mapping[str, str]) -> Verdict:
        candidate = candidate_of(lease)

        async def error_with(options: Fields, schema: bytes = b"") -> str | None:
            return await self._error(candidate, embeds, options, schema, headers)

        loaded = candidate.options_to_send(lease.num_ctx)
        try:
            async with (
                asyncio.timeout(_LONGEST_SECONDS),
                self._turns.setdefault(candidate.server_model, asyncio.Lock()),
            ):
                with_schema = await error_with(loaded, schema) if schema else ""
                if with_schema is None:
                    return Verdict.REQUEST
                if await error_with(loaded) is None:
                    return Verdict.SCHEMA if failures.is_crash(with_schema) else Verdict.REQUEST
                is_unusual = candidate.has_free_options or failures.costly_options(lease)
                if is_unusual and await error_with(candidate.usual_options) is None:
                    # One client's bad `num_thread` must not mark the context as too large for all.
                    return Verdict.REQUEST if candidate.has_free_options else Verdict.OPTIONS
                return Verdict.SERVER
        except (GatewayError, TimeoutError):
            # The check may have waited behind other work, or be a request that this model does not take.
            return Verdict.UNKNOWN

    async def _error(
        self,
        candidate: TargetCandidate,
        embeds: bool,
        options: Fields,
        schema: bytes,
        headers: Mapping[str, str],
    ) -> str | None:
        """The server's error for a minimal request, or None if it answered."""
        fields: Fields = {"input": "Hi", "options": options}
        if not embeds:
            options = options | {"num_predict": _SCHEMA_TOKENS if schema else 1}
            fields = {"messages": [{"role": "user", "content": "Hi"}], "stream": False, "options": options}
            fields |= {"format": Raw(schema)} if schema else {}
        try:
            await self._model_control.ask(
                candidate.target, ollama.EMBED if embeds else ollama.CHAT, fields, headers
            )
        except Unsupported:
            raise
        except UpstreamError as error:
            return error.message
        return None
