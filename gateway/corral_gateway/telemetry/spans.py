"""OpenTelemetry spans: one for a request, and under it one for each wait and each attempt.

Like a log line, they hold no text of the client's and none of a server's errors.
"""

import copy
import threading
from collections.abc import Mapping
from importlib.metadata import version
from urllib.parse import urlsplit

from msgspec.structs import asdict
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.job import Job, Outcome, Placement
from corral_gateway.telemetry.entry import Entry
from corral_gateway.wire.dialect import Operation

_FLUSH_SECONDS = 3
_NOT_CHATS = {
    "/api/generate": "text_completion",
    "/v1/completions": "text_completion",
    "/v1/audio/transcriptions": "transcription",
    "/v1/audio/translations": "transcription",
    "/v1/audio/speech": "generate_content",
    "/v1/images/generations": "generate_content",
    "/v1/images/edits": "generate_content",
    "/v1/systemone": "decision",
}
_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self) -> None:
        service = Resource.create({"service.name": "corral-gateway", "service.version": version("corral")})
        # Not the global provider: FastAPI and the MCP SDK would then trace too, with paths and error texts.
        self._provider = TracerProvider(
            resource=service.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("corral")

    def begin(self, exchange: HttpExchange) -> "RequestTrace":
        return RequestTrace(self._tracer, exchange)

    def close(self) -> None:
        """Sends the last spans, in a thread: the SDK waits up to 30 s for a dead collector."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


class RequestTrace:
    """The spans of one request. It is the `Trace` of each job that runs for it."""

    def __init__(self, tracer: trace.Tracer, exchange: HttpExchange) -> None:
        parent = exchange.headers.get(b"traceparent", b"").decode("latin-1")
        self._tracer = tracer
        self._request = tracer.start_span(
            exchange.scope["method"], _W3C.extract({"traceparent": parent}), SpanKind.SERVER
        )
        self._context = trace.set_span_in_context(self._request)
        self._step: Span | None = None
        self._is_attempt = False

    def branch(self) -> "RequestTrace":
        branch = copy.copy(self)
        branch._step, branch._is_attempt = None, False
        return branch

    def waiting(self) -> None:
        self._end_step()
        self._step = self._tracer.start_span("wait", self._context)

    def attempting(self, job: Job, placement: Placement) -> Mapping[str, str]:
        self._end_step()
        operation, target, server = _operation_name(job.operation), placement.target, placement.target.server
        url = urlsplit(server.config.url)
        attributes: dict[str, str | int] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": server.endpoint.protocol.lower(),
            "gen_ai.request.model": target.label,
            "gen_ai.request.stream": job.request.stream,
            "server.address": url.hostname or "",
            "server.port": url.port or (443 if url.scheme == "https" else 80),
            "corral.endpoint": server.endpoint.name,
            "corral.server": server.config.name,
            "corral.reason": placement.reason,
        }
        name = f"{operation} {target.label}"
        self._step = self._tracer.start_span(name, self._context, SpanKind.CLIENT, attributes)
        self._is_attempt = True
        headers = dict(job.upstream_headers)
        _W3C.inject(headers, trace.set_span_in_context(self._step))
        return headers

    def failed(self, status: int) -> None:
        if self._step is not None:
            _mark_failed(self._step, status)

    def finished(self, outcome: Outcome) -> None:
        if self._step is not None and self._is_attempt:
            self._step.set_attributes(_results(outcome))
        if outcome.error is not None:
            self.failed(outcome.error.status)
        self._end_step()

    def end(self, entry: Entry) -> None:
        attributes: dict[str, str | int] = {
            "http.request.method": entry.method,
            "http.route": entry.path,
            "http.response.status_code": entry.status,
            "corral.request.id": entry.id,
            "corral.caller": entry.caller,
            "corral.route": entry.route,
            "corral.model": entry.model,
            "corral.refusal": entry.refusal,
            "corral.attempts": entry.attempts,
        }
        self._request.update_name(f"{entry.method} {entry.path}")
        self._request.set_attributes(_without_empty(attributes))
        for resume in entry.resumes:
            fields = {f"corral.resume.{name}": value for name, value in asdict(resume).items()}
            self._request.add_event("resume", _without_empty(fields))
        if entry.status >= 500:
            _mark_failed(self._request, entry.status)
        self._request.end()

    def _end_step(self) -> None:
        if self._step is not None:
            self._step.end()
        self._step, self._is_attempt = None, False


def _without_empty(attributes: Mapping[str, str | int]) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value != ""}


def _operation_name(operation: Operation) -> str:
    return "embeddings" if operation.embeds else _NOT_CHATS.get(operation.path, "chat")


def _results(outcome: Outcome) -> dict[str, float]:
    results: dict[str, float] = {}
    if (tokens := outcome.tokens) is not None:
        results["gen_ai.usage.input_tokens"] = tokens.prompt
        results["gen_ai.usage.output_tokens"] = tokens.completion
        results["corral.usage.estimated"] = tokens.prompt_estimated or tokens.completion_estimated
    first_byte, placement = outcome.first_byte, outcome.placement
    # A resumed stream had its first chunk before its last attempt began.
    if first_byte is not None and placement is not None and first_byte >= placement.at:
        results["gen_ai.response.time_to_first_chunk"] = first_byte - placement.at
    if outcome.durations:
        results["corral.load_seconds"] = outcome.durations[0]
    return results


def _mark_failed(span: Span, status: int) -> None:
    span.set_attribute("error.type", str(status))
    span.set_status(StatusCode.ERROR)
