"""OpenTelemetry spans: one for a request, and under it one for each wait and each attempt.

Like a log line, they hold no text of the client's and none of a server's errors.
"""

import threading
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.call import Call
from corral_gateway.inventory.catalog import Target
from corral_gateway.telemetry.entry import Entry
from corral_gateway.wire.dialect import Operation

_FLUSH_SECONDS = 3
_NOT_CHATS = {
    "/api/generate": "text_completion",
    "/v1/completions": "text_completion",
    "/v1/audio/transcriptions": "transcription",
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

    def begin(self, exchange: HttpExchange) -> "Trace":
        return Trace(self._tracer, exchange)

    def close(self) -> None:
        """The SDK would wait up to 30 s for a dead collector, and takes no shorter limit."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


class Trace:
    """Of one request. Each step ends where the next begins."""

    def __init__(self, tracer: trace.Tracer, exchange: HttpExchange) -> None:
        # A chat's or an agent's call has only the first, and one turned away at the door only the second.
        parent = exchange.upstream_headers.get("traceparent") or exchange.headers.get(
            b"traceparent", b""
        ).decode("latin-1")
        self._tracer = tracer
        self._request = tracer.start_span(
            f"POST {exchange.path}", _W3C.extract({"traceparent": parent}), SpanKind.SERVER
        )
        self._context = trace.set_span_in_context(self._request)
        self._step: Span | None = None
        self._is_attempt = False

    def waiting(self) -> None:
        self._end_step()
        self._step = self._tracer.start_span("wait", self._context)

    def attempting(self, call: Call, target: Target) -> None:
        self._end_step()
        operation, server = _operation_name(call.operation), target.server
        url = urlsplit(server.config.url)
        attributes: dict[str, str | int] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": server.endpoint.protocol.lower(),
            "gen_ai.request.model": target.label,
            "gen_ai.request.stream": call.request.stream,
            "server.address": url.hostname or "",
            "server.port": url.port or (443 if url.scheme == "https" else 80),
            "corral.endpoint": server.endpoint.name,
            "corral.server": server.config.name,
            "corral.reason": call.reason,
        }
        name = f"{operation} {target.label}"
        self._step = self._tracer.start_span(name, self._context, SpanKind.CLIENT, attributes)
        self._is_attempt = True
        # A copy, as the calls of one agent run share theirs.
        call.exchange.upstream_headers = headers = dict(call.exchange.upstream_headers)
        _W3C.inject(headers, trace.set_span_in_context(self._step))

    def failed(self, status: int) -> None:
        if self._step is not None:
            _mark_failed(self._step, status)

    def end(self, entry: Entry, call: Call | None) -> None:
        if call is not None and self._step is not None and self._is_attempt:
            self._step.set_attributes(_results(entry, call))
        if entry.status >= 400:
            self.failed(entry.status)
        self._end_step()
        attributes: dict[str, str | int] = {
            "http.request.method": "POST",
            "http.route": entry.path,
            "http.response.status_code": entry.status,
            "corral.request.id": entry.id,
            "corral.caller": entry.caller,
            "corral.route": entry.route,
            "corral.model": entry.model,
            "corral.refusal": entry.refusal,
            "corral.attempts": entry.attempts,
        }
        self._request.set_attributes({name: value for name, value in attributes.items() if value != ""})
        if entry.status >= 500:
            _mark_failed(self._request, entry.status)
        self._request.end()

    def _end_step(self) -> None:
        if self._step is not None:
            self._step.end()
        self._step, self._is_attempt = None, False


def _operation_name(operation: Operation) -> str:
    return "embeddings" if operation.embeds else _NOT_CHATS.get(operation.path, "chat")


def _results(entry: Entry, call: Call) -> dict[str, float]:
    results: dict[str, float] = {}
    if call.usage is not None:
        results["gen_ai.usage.input_tokens"] = entry.prompt_tokens
        results["gen_ai.usage.output_tokens"] = entry.completion_tokens
        results["corral.usage.estimated"] = entry.estimated
    if call.first_byte is not None:
        results["gen_ai.response.time_to_first_chunk"] = call.first_byte - call.sent_at
    if entry.load_ms is not None:
        results["corral.load_seconds"] = entry.load_ms / 1000
    return results


def _mark_failed(span: Span, status: int) -> None:
    span.set_attribute("error.type", str(status))
    span.set_status(StatusCode.ERROR)
