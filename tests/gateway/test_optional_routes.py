"""The routes that only some servers have, through a real gateway and the official SDKs."""

import json
from threading import Event

import httpx
import ollama
import openai
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.wire.operations import OPERATIONS
from corral_gateway.wire.usage import TOKENS_PER_ATTACHMENT
from tests.gateway.pools import Pool, bearer, endpoint, key, key_of, lines, route, served_by
from tests.gateway.streams import event
from tests.lab.fake_ollama import PROMPT_TOKENS, FakeOllama, Script
from tests.lab.fake_ollama.media import IMAGE, SOUND
from tests.lab.fake_ollama.profiles import OPTIONAL_ROUTES, PROFILES
from tests.lab.processes import wait_for
from tests.telemetry.observing import logged

CAN = {"m:latest": ["completion", "image", "audio", "speech", "decision"]}
KEYS = key("app"), key("narrow", models="other"), key("boss", admin="true")
QUESTIONS = {"open": {"type": "choice", "instructions": "Which?", "criteria": {"a": None, "b": "B"}}}
COMPACT = "/v1/responses/compact"
SPEECH, DRAW, EDIT = "/v1/audio/speech", "/v1/images/generations", "/v1/images/edits"


def call(pool, path, model="alias", who="app", **fields):
    if "translations" in path:
        body = {"data": {"model": model}, "files": {"file": ("a.wav", b"RIFF")}}
    else:
        body = {"json": {"model": model, "input": "A horse", "prompt": "A horse", **fields}}
    return pool.http.post(path, headers=bearer(who), **body)


def degraded(pool):
    status = httpx.get(f"{pool.admin_url}/status", headers=bearer("boss"), trust_env=False)
    return [bool(server["degraded"]) for server in status.json()["servers"]]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """A gateway before one server of each profile, each of which lacks the other's routes."""
    with (
        FakeOllama(profile="0.24", capabilities=CAN, loaded=[*CAN]) as old,
        FakeOllama(profile="new", capabilities=CAN, loaded=[*CAN]) as new,
    ):
        manifests = [endpoint("old", old), endpoint("new", new), *KEYS]
        manifests += [route("alias", "m"), route("fixed", "m", keepAlive="1h", options={"seed": 7})]
        with Pool(tmp_path_factory.mktemp("optional"), manifests) as pool:
            pool.old, pool.new = old, new
            pool.http.headers.update(bearer("app"))
            pool.sdk = openai.OpenAI(
                base_url=f"{pool.url}/v1", api_key=key_of("app"), max_retries=0, http_client=pool.http
            )
            yield pool


@pytest.fixture
def pool(rig):
    yield rig
    rig.old.script = rig.new.script = Script()
    rig.old.intercept = rig.new.intercept = None


@pytest.mark.parametrize("path", OPTIONAL_ROUTES)
def test_a_route_reaches_the_server_that_has_it_and_is_on_record(pool, path):
    name = "old" if path in PROFILES["0.24"].routes else "new"
    before = pool.metric("corral_tokens_total")
    replies = [call(pool, path, prompt=f"A horse {number}") for number in range(8)]
    assert {(reply.status_code, served_by(reply)) for reply in replies} == {(200, name)}
    assert pool.metric("corral_tokens_total") > before
    last = replies[-1].headers["x-request-id"]
    line = wait_for(
        lambda: next((line for line in logged(pool, 1) if last in line.values()), None), "its log line"
    )
    assert {path, "alias", "app"} <= {value for value in line.values() if isinstance(value, str)}
    assert degraded(pool) == [False, False]


@pytest.mark.parametrize("path", OPTIONAL_ROUTES)
def test_the_model_is_checked_against_the_key(pool, path):
    seen = len(pool.old.seen + pool.new.seen)
    assert call(pool, path, "m", who="narrow").status_code == 404
    assert call(pool, path, "other", who="narrow", Model="m").status_code == 404
    assert call(pool, path, "").status_code == 400
    assert len(pool.old.seen + pool.new.seen) == seen


@pytest.mark.parametrize("profile", PROFILES)
def test_a_route_that_no_server_has_gets_501_and_harms_none(fake, serve, profile):
    servers = [fake(profile=profile, capabilities=CAN) for _ in "ab"]
    pool = serve(*map(endpoint, "ab", servers), *KEYS)
    for path in 4 * [path for path in OPTIONAL_ROUTES if path not in PROFILES[profile].routes]:
        reply = call(pool, path, "m")
        assert reply.status_code == 501
        assert f"does not serve {path}" in reply.json()["error"]["message"]
    assert degraded(pool) == [False, False]
    assert [server.checks for server in servers] == [[], []]


def test_the_ollama_sdk_gets_a_decision(pool):
    client = ollama.Client(pool.url, headers=bearer("app"), trust_env=False)
    decision = client.systemone("fixed", "The gate is open.", QUESTIONS, keep_alive=0)
    assert (decision.model, decision.answers["open"].noul) == ("fixed", 0.75)
    sent = next(seen.body for seen in reversed(pool.new.seen) if seen.path == "/v1/systemone")
    assert (sent["model"], sent["questions"], sent["keep_alive"]) == ("m:latest", QUESTIONS, 3600)


@pytest.mark.filterwarnings("ignore:deprecated")  # which the SDK says of translations
def test_the_openai_sdk_compacts_translates_speaks_and_draws(pool):
    sdk = pool.sdk
    compacted = sdk.responses.compact(model="alias", input="A horse")
    assert (compacted.output[0].type, compacted.usage.input_tokens) == ("compaction", PROMPT_TOKENS)
    assert sdk.audio.translations.create(model="alias", file=("a.wav", b"RIFF")).text == "t0 t1 t2 "
    speech = sdk.audio.speech.create(model="alias", input="A horse", voice="alloy")
    assert (speech.content, speech.response.headers["content-type"]) == (3 * SOUND, "audio/wav")
    assert sdk.images.generate(model="fixed", prompt="A horse").data[0].b64_json == IMAGE
    assert next(seen.body for seen in reversed(pool.old.seen) if seen.path == DRAW)["seed"] == 7
    events = sdk.images.generate(model="alias", prompt="A horse", stream=True)
    assert [(each.type, each.b64_json) for each in events] == [("image_generation.completed", IMAGE)]


@pytest.mark.parametrize("loaded", [[], [*CAN]])
def test_a_summary_of_a_conversation_that_ollama_had_to_cut_is_refused(fake, serve, loaded):
    server = fake(profile="new", capabilities=CAN, loaded=loaded)
    pool = serve(endpoint("a", server), route("cutting", "m", truncate=True), *KEYS)
    long = "A horse. " * 20_000
    refused = call(pool, COMPACT, "m", input=long)
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "context_length_exceeded")
    assert call(pool, COMPACT, "cutting", input=long).headers["x-corral-truncated"] == "true"
    assert call(pool, COMPACT, "m", input=long[:4000]).is_success
    assert degraded(pool) == [False]


def test_a_long_conversation_that_ollama_counts_whole_is_compacted(pool):
    async def compact(request):
        if request.path == COMPACT:
            return web.json_response({"output": [], "usage": {"input_tokens": 44_000, "output_tokens": 9}})
        return None

    pool.new.intercept = compact
    assert call(pool, COMPACT, input="A horse. " * 20_000).is_success


def test_the_openai_sdk_edits_with_a_form(pool):
    forms = []

    async def edit(request):
        if request.path != EDIT:
            return None
        form = await request.post()
        forms.append((form.getall("model"), [file.file.read() for file in form.getall("image[]")]))
        return web.json_response({"created": 1, "data": [{"b64_json": IMAGE}]})

    pool.old.intercept = pool.new.intercept = edit
    images = [("a.png", b"\x89a\r\n"), ("b.png", b"\x89b")]
    assert pool.sdk.images.edit(model="alias", image=images, prompt="A fence").data[0].b64_json == IMAGE
    assert forms == [(["m:latest"], [content for _, content in images])]
    reply = pool.http.post(EDIT, data={"model": "alias"}, files={"mask": images[0]})
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "image is required")


@pytest.mark.parametrize("stream", [True, False])
def test_an_image_from_generate_passes_and_is_counted(pool, stream):
    before = pool.metric("corral_tokens_total", type="completion")
    *steps, last = lines(call(pool, "/api/generate", stream=stream, width=512))
    assert [step["completed"] for step in steps] == ([1, 2, 3] if stream else [])
    assert (last["model"], last["image"]) == ("alias", IMAGE)
    assert call(pool, DRAW).is_success
    assert pool.metric("corral_tokens_total", type="completion") == before + 2 * TOKENS_PER_ATTACHMENT


def test_audio_arrives_while_the_server_is_still_speaking(pool):
    pool.new.script = Script(gate=Event())
    with pool.http.stream("POST", SPEECH, json={"model": "m", "input": "A horse"}) as reply:
        parts = reply.iter_raw()
        assert next(parts) == SOUND
        pool.new.script.gate.set()
        assert b"".join(parts) == 2 * SOUND


def test_audio_that_breaks_off_cuts_the_connection_with_nothing_added(fake, serve):
    pool, received = serve(endpoint("a", fake(profile="new", script=Script(ending="cut", pause=0.01)))), []
    with (
        pool.http.stream("POST", SPEECH, json={"model": "m", "input": "A horse"}) as reply,
        pytest.raises(httpx.TransportError),
    ):
        received.extend(reply.iter_raw())
    assert (3 * SOUND).startswith(b"".join(received))


@pytest.mark.parametrize(("path", "stream"), [(SPEECH, False), (DRAW, False), (DRAW, True)])
def test_an_empty_200_is_an_error(fake, serve, path, stream):
    server = fake(
        profile="new" if path == SPEECH else "0.24", capabilities=CAN, script=Script(ending="silent")
    )
    assert call(serve(endpoint("a", server), key("app")), path, "m", stream=stream).status_code == 502


def reader(path, content_type):
    operation = OPERATIONS[path]
    reply = operation.reply(operation.read(b'{"model":"m","stream":true}', b""), "m")
    reply.begin(content_type)
    return reply


def read(reply, stream, size):
    parts = [reply.feed(stream[start : start + size]) for start in range(0, len(stream), size)]
    return b"".join([*parts, reply.end()])


@given(
    st.binary(min_size=1), st.integers(1, 9), st.sampled_from([b"audio/L16; rate=8000", b"text/html", b""])
)
def test_audio_passes_byte_for_byte_and_never_as_a_page(audio, size, content_type):
    reply = reader(SPEECH, content_type)
    assert (read(reply, audio, size), reply.finished) == (audio, True)
    assert reply.raw_type == (content_type if b"audio" in content_type else b"application/octet-stream")


EVENTS = {
    SPEECH: ("speech.audio.delta", "speech.audio.done"),
    DRAW: ("image_generation.partial_image", "image_generation.completed"),
    EDIT: ("image_edit.partial_image", "image_edit.completed"),
}


@pytest.mark.parametrize("path", EVENTS)
@given(texts=st.lists(st.text()), size=st.integers(1, 200), kept=st.floats(0, 1))
def test_events_pass_wherever_they_are_split_and_only_the_last_ends_them(path, texts, size, kept):
    part, last = EVENTS[path]
    usage = {"input_tokens": 5, "output_tokens": 9}
    stream = b"".join([*(event(part, b64_json=text) for text in texts), event(last, usage=usage)])
    reply = reader(path, b"text/event-stream")
    assert (read(reply, stream, size), reply.finished, reply.raw_type) == (stream, True, None)
    assert (reply.usage.prompt, reply.usage.completion) == (5, 9)
    cut = reader(path, b"text/event-stream")
    read(cut, stream[: int(kept * (len(stream) - 3))], size)
    assert not cut.finished


def test_every_image_of_a_stream_passes():
    stream = 2 * event("image_generation.completed", b64_json=IMAGE)
    reply = reader(DRAW, b"text/event-stream")
    assert read(reply, stream, 7) == stream
    assert reply.usage.estimated_completion == 2 * TOKENS_PER_ATTACHMENT
    failing = reader(DRAW, b"text/event-stream")
    read(failing, stream + b"data: %s\n\n" % json.dumps({"error": {"message": "no room"}}).encode(), 7)
    assert (failing.finished, failing.failure) == (False, "no room")
