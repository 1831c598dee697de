import socket
import threading

import httpx
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from corral_gateway.config.settings import CannotStart
from corral_gateway.telemetry.tracing import wants_traces
from tests.gateway.pools import HELLO, endpoint, route
from tests.lab.corral import Sidecar
from tests.lab.fake_ollama import PROMPT_TOKENS, Script
from tests.lab.processes import wait_for
from tests.telemetry.observing import attributes

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
ON = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.mark.parametrize(
    ("env", "wanted"),
    [
        ({}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, False),
        (ON, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://127.0.0.1/v1/traces"}, True),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, True),
        (ON | {"OTEL_SDK_DISABLED": "TRUE", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, False),
        (ON | {"OTEL_SDK_DISABLED": "false"}, True),
        (ON | {"OTEL_TRACES_EXPORTER": "none"}, False),
        (
            ON
            | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            True,
        ),
    ],
)
def test_the_standard_variables_decide(env, wanted):
    assert wants_traces(env) is wanted


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1:4318"),
    ],
)
def test_a_setting_that_cannot_work_is_named(name, value):
    with pytest.raises(CannotStart, match=name):
        wants_traces(ON | {name: value})


def test_a_retry_through_a_sidecar_joins_the_clients_trace(fake, serve, collector, tmp_path):
    bad, good = fake(script=Script(status=500)), fake()
    env = collector.env | {"OTEL_SERVICE_NAME": "pool-7", "OTEL_EXPORTER_OTLP_HEADERS": "x-tenant=seven"}
    pool = serve(endpoint("bad", bad), endpoint("good", good, priority=1), route("chat", "m"), env=env)
    with Sidecar(tmp_path, pool.url) as sidecar:
        body = {"model": "chat", "messages": HELLO}
        reply = httpx.post(f"{sidecar.url}/api/chat", json=body, headers=SAMPLED, trust_env=False, timeout=60)

    request, *steps = spans = collector.spans(5)
    assert [span.name for span in spans] == ["POST /api/chat", *["wait", "chat m:latest"] * 2]
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert (request.parent_span_id.hex(), request.kind) == (PARENT, Span.SPAN_KIND_SERVER)
    assert {step.parent_span_id for step in steps} == {request.span_id}
    assert [span.status.code == Status.STATUS_CODE_ERROR for span in spans] == [0, 0, 1, 0, 0]
    failed, served = steps[1], steps[3]
    for server, span in ((bad, failed), (good, served)):
        assert server.seen[0].headers["traceparent"] == f"00-{TRACE}-{span.span_id.hex()}-01"
    assert attributes(failed)["error.type"] == "500"
    assert attributes(served).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "ollama"),
        ("gen_ai.request.model", "m:latest"),
        ("gen_ai.usage.input_tokens", PROMPT_TOKENS),
        ("gen_ai.usage.output_tokens", 3),
        ("server.port", good.port),
        ("corral.endpoint", "good"),
    }
    assert attributes(request).items() >= {
        ("corral.request.id", reply.headers["x-request-id"]),
        ("corral.route", "chat"),
        ("corral.attempts", 2),
        ("http.response.status_code", 200),
    }
    assert attributes(collector.batches[0].resource)["service.name"] == "pool-7"
    path, headers, _ = collector.posts[0]
    assert (path, headers["x-tenant"]) == ("/v1/traces", "seven")


def test_every_kind_of_request_is_traced_and_flushed_at_exit(fake, serve, collector):
    server = fake(models=["m:latest", "embed:latest"])
    env = collector.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"}
    pool = serve(endpoint("a", server), env=env, sessions=True)
    assert pool.chat(headers={"traceparent": f"00-{TRACE}-{PARENT}-00"}).is_success
    assert server.seen[0].headers["traceparent"].endswith("-00")
    assert pool.chat("absent").status_code == 404
    embedding = {"model": "embed", "input": "x"}
    assert pool.http.post("/api/embed", json=embedding, headers={"traceparent": "junk"}).is_success
    assert pool.http.post("/api/generate", json={"model": "m", "prompt": "x"}).is_success
    assert pool.http.post("/v1/chat", json={"model": "m", "input": "x"}, headers=SAMPLED).is_success
    assert not collector.posts

    pool.stop(timeout=60)
    spans = [span for span in collector.spans() if span.name != "wait"]
    assert [(span.name, span.trace_id.hex() == TRACE) for span in spans] == [
        ("POST /api/chat", False),
        ("POST /api/embed", False),
        ("embeddings embed:latest", False),
        ("POST /api/generate", False),
        ("text_completion m:latest", False),
        ("POST /v1/chat", True),
        ("chat m:latest", True),
    ]
    assert attributes(spans[0])["corral.refusal"] == "unknown_model"
    assert attributes(collector.batches[0].resource)["service.name"] == "corral-gateway"


def test_a_collector_that_never_answers_holds_up_no_request_and_no_exit(fake, serve, collector):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = collector.env | {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "600000",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        }
        pool = serve(endpoint("a", fake()), env=env)
        assert pool.chat().is_success
        silent.settimeout(30)
        with silent.accept()[0]:
            assert all(pool.chat().is_success for _ in range(30))
            pool.stop(timeout=25)
    assert pool.returncode == 0


def test_turned_off_the_sdk_is_not_imported_and_traceparent_passes(fake, serve, collector):
    server = fake()
    env = collector.env | {"OTEL_SDK_DISABLED": "true", "PYTHONPROFILEIMPORTTIME": "1"}
    pool = serve(endpoint("a", server), env=env)
    assert pool.chat(headers=SAMPLED).is_success
    pool.stop()
    assert server.seen[0].headers["traceparent"] == SAMPLED["traceparent"]
    assert "corral_gateway.telemetry.tracing" in pool.log()
    assert "opentelemetry.sdk" not in pool.log()
    assert not collector.posts


def test_a_client_that_leaves_ends_its_spans(fake, serve, collector):
    server = fake(script=Script(gate=threading.Event()))
    pool = serve(endpoint("a", server), env=collector.env)
    with pool.stream():
        wait_for(lambda: server.seen, "the request")
    request, _, attempt = collector.spans(3)
    assert attributes(request)["http.response.status_code"] == 499
    assert attributes(attempt)["corral.usage.estimated"] is True
