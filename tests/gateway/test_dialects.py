"""Responses, Anthropic's messages and transcriptions: their requests, counts, ends and errors."""

import email
import json
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest
from aiohttp import web

from corral_gateway.errors import GatewayError
from corral_gateway.wire.dialect import Destination, ParsedRequest
from corral_gateway.wire.operations import OPERATIONS
from tests.gateway import streams
from tests.gateway.pools import HELLO, Pool, bearer, endpoint, key, key_of, route
from tests.gateway.streams import PROMPT_TOKENS, event
from tests.lab.fake_ollama import FakeOllama

RESPONSES, MESSAGES, AUDIO = "/v1/responses", "/v1/messages", "/v1/audio/transcriptions"
COUNT = "/v1/messages/count_tokens"
SOUND = b"RIFF\x00\xff\r\n--b-\r\n" * 1000
FORM = b"multipart/form-data; boundary=b"


class _Hearing(FakeOllama):
    def _show(self, name):
        return super()._show(name) | {"capabilities": ["completion", "audio"]}


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """A gateway, whose servers answer with `rig.answer`: status, content type and body.

    The model "m" is on Ollama, and "v1" on an OpenAI-style server, to which /v1 passes as bytes.
    """
    rig = SimpleNamespace()

    async def answer(request):
        if request.path not in streams.BY_PATH:
            return None
        rig.request = SimpleNamespace(
            query=request.query_string, headers=request.headers, body=await request.read()
        )
        status, content_type, body = rig.answer
        return web.Response(status=status, content_type=content_type, body=body)

    with (
        _Hearing(models=["m:latest", "other:latest"], intercept=answer) as server,
        FakeOllama(models=["v1"], intercept=answer) as relayed,
    ):
        endpoints = endpoint("a", server), endpoint("b", relayed, protocol="OpenAI")
        # A cut stream would wait for its server to recover, as that gives the same answer to every call.
        routes = route("m", "m", timeouts={"unavailable": "0s"}), route("alias", "m")
        manifests = [*endpoints, *routes, key("app"), key("narrow", models="other")]
        with Pool(tmp_path_factory.mktemp("dialects"), manifests) as rig.pool:
            rig.pool.http.headers.update(bearer("app"))
            yield rig


@pytest.fixture(scope="module")
def sdk_streams(rig):
    """By path, a call that streams with the official SDK, and what that SDK raises."""
    url, own = rig.pool.url, {"api_key": key_of("app"), "max_retries": 0}
    with ExitStack() as stack:
        native = stack.enter_context(ollama.Client(url, headers=bearer("app"), trust_env=False))
        transport = openai.DefaultHttpxClient(trust_env=False)
        v1 = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", http_client=transport, **own))
        transport = anthropic.DefaultHttpxClient(trust_env=False)
        claude = stack.enter_context(anthropic.Anthropic(base_url=url, http_client=transport, **own))
        ask = {"model": "v1", "stream": True}
        yield {
            "/api/chat": (lambda: native.chat("m", HELLO, stream=True), ollama.ResponseError),
            "/v1/chat/completions": (
                lambda: v1.chat.completions.create(messages=HELLO, **ask),
                openai.APIError,
            ),
            RESPONSES: (lambda: v1.responses.create(input="Hello", **ask), openai.APIError),
            MESSAGES: (
                lambda: claude.messages.create(messages=HELLO, max_tokens=9, **ask),
                anthropic.APIStatusError,
            ),
            AUDIO: (
                lambda: v1.audio.transcriptions.create(file=("a.wav", SOUND), prompt="Hello", **ask),
                openai.APIError,
            ),
        }


def charged(pool, source):
    return [pool.metric("corral_tokens_total", source=source, type=kind) for kind in ("prompt", "completion")]


def reader(path, server_model="m"):
    return OPERATIONS[path].reply(ParsedRequest({}, "m", True, b""), server_model)


def outbound(path, body, content_type=b"", protocol="Ollama", **options):
    operation = OPERATIONS[path]
    to = Destination("real:7b", protocol, options, None, "medium")
    return operation.outbound(operation.read(body, content_type), to)


def form(*parts):
    """Each part is the end of its Content-Disposition, and its content."""
    head = b"--b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n"
    return b"".join(head % (disposition.encode(), content) for disposition, content in parts) + b"--b--\r\n"


def parts_of(body, content_type):
    message = email.message_from_bytes(f"Content-Type: {content_type}\r\n\r\n".encode() + body)
    return [
        (part.get_param("name", header="content-disposition"), part.get_payload(decode=True))
        for part in message.get_payload()
    ]


MODEL_PART, FILE_PART = ('name="model"', b"m"), ('name="file"; filename="a.wav"', SOUND)


@pytest.mark.parametrize("path", streams.BY_PATH)
def test_a_cut_stream_raises_in_the_sdk_and_is_estimated(rig, sdk_streams, path):
    call, error = sdk_streams[path]
    frames = streams.BY_PATH[path](["a", "b", "c", "never sent"])
    rig.answer = 200, "text/event-stream", b"".join(frames)
    assert len(list(call())) >= 4

    cut = next(number for number, frame in enumerate(frames) if b"never sent" in frame)
    rig.answer = 200, "text/event-stream", b"".join(frames[:cut])
    reported, estimated, got = charged(rig.pool, "reported"), charged(rig.pool, "estimated"), []
    with pytest.raises(error, match="ended early"):
        got.extend(call())
    assert len(got) == cut
    prompt, completion = charged(rig.pool, "estimated")
    assert 0 < prompt - estimated[0] < 20 and completion - estimated[1] == 3
    assert charged(rig.pool, "reported") == reported


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    "failure",
    [
        event("error", error={"message": "out of memory"}),
        event("error", message="out of memory"),
        b'event: error\ndata: {"type":"server_error","message":"out of memory"}\n\n',
    ],
)
def test_a_servers_error_event_raises_in_the_sdk(rig, sdk_streams, path, failure):
    call, error = sdk_streams[path]
    rig.answer = 200, "text/event-stream", streams.BY_PATH[path](["a"])[0] + failure
    with pytest.raises(error, match="out of memory"):
        list(call())


def test_a_failed_response_raises_in_the_sdk_and_counts_as_a_failure(rig, sdk_streams):
    call, error = sdk_streams[RESPONSES]
    usage = {"input_tokens": 5, "output_tokens": 1}
    failed = event("response.failed", response={"error": {"message": "out of memory"}, "usage": usage})
    rig.answer = 200, "text/event-stream", b"".join(streams.responses(["a"])[:-1]) + failed
    failures, tokens, got = (
        rig.pool.metric("corral_requests_total", status="502"),
        charged(rig.pool, "reported"),
        [],
    )
    with pytest.raises(error, match="out of memory"):
        got.extend(call())
    assert got[-1].type == "response.failed"
    assert rig.pool.metric("corral_requests_total", status="502") == failures + 1
    assert charged(rig.pool, "reported") == [tokens[0] + 5, tokens[1] + 1]


def test_an_incomplete_response_is_an_end():
    reply, stream = reader(RESPONSES), b"".join(streams.responses(["a"], end="response.incomplete"))
    assert reply.feed(stream) == stream
    assert (reply.finished, reply.usage.prompt, reply.usage.completion) == (True, PROMPT_TOKENS, 1)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_unknown_events_pass(path):
    unknown = event("news", delta=[1], message="text", response=7, usage="none", model="theirs")
    assert reader(path, "real:7b").feed(unknown) == unknown


def test_cached_tokens_are_prompt_tokens():
    usage = {"input_tokens": 2, "cache_creation_input_tokens": 30, "cache_read_input_tokens": 400}
    plain, streamed = reader(MESSAGES), reader(MESSAGES)
    plain.plain(streams.compact({"usage": usage | {"output_tokens": 5}}))
    streamed.feed(event("message_start", message={"usage": usage | {"output_tokens": 1}}))
    assert streamed.usage.prompt is None
    streamed.feed(event("message_delta", usage={"input_tokens": None, "output_tokens": 5}))
    assert [(reply.usage.prompt, reply.usage.completion) for reply in (plain, streamed)] == [(432, 5)] * 2


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (MESSAGES, {"content": [{"text": "x" * 50}]}),
        (RESPONSES, {"output": [{"content": [{"text": "x" * 50}]}]}),
    ],
)
def test_zeros_are_not_counts(path, content):
    reply = reader(path)
    reply.plain(streams.compact(content | {"usage": {"input_tokens": 0, "output_tokens": 0}}))
    assert (reply.usage.prompt, reply.usage.completion, reply.usage.estimated_completion) == (None, None, 13)


@pytest.mark.parametrize(
    ("path", "carried"),
    [
        (RESPONSES, {"max_output_tokens": 7, "temperature": 0, "top_k": 3}),
        (MESSAGES, {"max_tokens": 7, "temperature": 0, "top_k": 3, "stop_sequences": ["."]}),
    ],
)
def test_a_routes_options_win_and_unknown_fields_stay(path, carried):
    options = {"num_predict": 7, "temperature": 0, "top_k": 3, "stop": ["."], "num_ctx": 8192}
    body = {"model": "x", "MODEL": "m", "novel": [1]} | {name.upper(): 99 for name in carried}
    sent = json.loads(outbound(path, streams.compact(body), protocol="OpenAI", **options).body)
    assert sent == {"model": "real:7b", "novel": [1], **carried}


def test_no_spelling_of_include_usage_turns_counting_off():
    body = b'{"model":"m","stream":true,"stream_options":{"include_usage":true,"Include_Usage":false,"x":1}}'
    sent = outbound("/v1/chat/completions", body, protocol="OpenAI")
    assert json.loads(sent.body)["stream_options"] == {"include_usage": True, "x": 1}
    assert b"usage" not in sent.reply.feed(b"".join(streams.openai_chat(["a"])))


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
@pytest.mark.parametrize(
    ("caller", "body", "status", "kind"),
    [
        ("nobody", {"model": "m"}, 401, "authentication_error"),
        ("app", {}, 400, "invalid_request_error"),
        ("app", [], 400, "invalid_request_error"),
        ("app", {"model": "nothing"}, 404, "not_found_error"),
        ("narrow", {"model": "m"}, 404, "not_found_error"),
    ],
)
def test_the_gateways_errors_have_anthropics_shape(rig, path, caller, body, status, kind):
    reply = rig.pool.http.post(path, json=body, headers=bearer(caller))
    assert (reply.status_code, reply.json()["type"], reply.json()["error"]["type"]) == (status, "error", kind)


@pytest.mark.parametrize(("status", "kind"), [(400, "invalid_request_error"), (503, "overloaded_error")])
def test_a_servers_error_in_openais_shape_gets_anthropics(rig, status, kind):
    rig.answer = status, "application/json", b'{"error":{"code":1,"message":"no good"}}'
    reply = rig.pool.chat("v1", MESSAGES)
    body = reply.json()
    assert (reply.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert "no good" in body["error"]["message"] and body["request_id"] == reply.headers["x-request-id"]


def test_count_tokens_covers_system_and_tools_and_asks_no_server(rig):
    def count(**fields):
        return rig.pool.chat("alias", COUNT, **fields).json()["input_tokens"]

    rig.request = None
    assert 0 < count() < count(system="word " * 50) < count(system="word " * 50, tools=[{"name": "weather"}])
    assert rig.pool.chat(path=COUNT, messages=[]).status_code == 400
    assert rig.request is None


def test_the_model_of_a_form_that_was_checked_is_the_one_sent(rig):
    rig.answer = 200, "application/json", b'{"text":"a horse, a horse"}'
    body = form(
        ('name="model"; filename="x"', b"other"),
        FILE_PART,
        ('name="model"', b"alias"),
        ('name="model"', b"other"),
        ('name="Model"', b"other"),
        ("name=\"extra[]\"; name*=UTF-8''model", b"other"),
    )
    before = charged(rig.pool, "estimated")
    reply = rig.pool.http.post(AUDIO + "?model=other", content=body, headers={"Content-Type": FORM})
    assert reply.json() == {"text": "a horse, a horse"}
    sent = rig.request
    assert parts_of(sent.body, sent.headers["Content-Type"]) == [
        ("model", b"m:latest"),
        ("file", SOUND),
        ("extra[]", b"other"),
    ]
    assert not sent.query and b"name*" not in sent.body
    assert charged(rig.pool, "estimated") == [before[0], before[1] + 4]
    narrow = {"Content-Type": FORM} | bearer("narrow")
    assert rig.pool.http.post(AUDIO + "?model=other", content=body, headers=narrow).status_code == 404


def test_a_transcript_as_text_is_never_a_failure_in_disguise(rig):
    def transcribe():
        return rig.pool.http.post(
            AUDIO, data={"model": "m", "response_format": "text"}, files={"file": SOUND}
        )

    rig.answer = 200, "application/json", '{"text":"é"}'.encode()
    reply = transcribe()
    assert (reply.content, reply.headers["content-type"]) == ("é".encode(), "text/plain")
    rig.answer = 200, "application/x-ndjson", b""
    reply = transcribe()
    assert (reply.status_code, reply.json()["error"]["type"]) == (502, "api_error")


def test_subtitles_and_a_fixed_temperature_on_an_openai_backend():
    body = form(MODEL_PART, FILE_PART, ('name="response_format"', b"srt"), ('name="temperature"', b"1"))
    sent = outbound(AUDIO, body, FORM, "OpenAI", temperature=0)
    assert sorted(parts_of(sent.body, sent.content_type)) == [
        ("file", SOUND),
        ("model", b"real:7b"),
        ("response_format", b"srt"),
        ("temperature", b"0"),
    ]
    assert sent.reply.plain(b"1\n00:00") == b"1\n00:00"


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (b'{"model":"m"}', b"application/json", "multipart/form-data"),
        (form(MODEL_PART, FILE_PART), b"multipart/form-data", "boundary"),
        (form(MODEL_PART, FILE_PART)[:-20], FORM, "ends early"),
        (b"", FORM, "ends early"),
        (form(FILE_PART), FORM, "model is required"),
        (form(MODEL_PART), FORM, "file is required"),
        (form(MODEL_PART, FILE_PART, (r'name="x\"; name=\"model"', b"other")), FORM, "name may hold only"),
        (form(*[MODEL_PART] * 1001), FORM, "more than 1000 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_form_is_refused_with_its_cause(body, content_type, cause):
    with pytest.raises(GatewayError, match=cause) as refused:
        OPERATIONS[AUDIO].read(body, content_type)
    assert refused.value.status == 400
