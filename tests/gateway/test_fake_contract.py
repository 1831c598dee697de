"""The fake's 0.24 profile sends what real Ollama sends, and loads, cuts and shifts when that does."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.gateway.pools import HELLO
from tests.lab.fake_ollama import FakeOllama, Runners, Script, Slots
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for

MODELS = ["smol:latest", "minilm:latest"]
SHORT = {"options": {"num_predict": 3}, "max_tokens": 3}
CHAT = {"model": "smol", "messages": HELLO, **SHORT}
REQUESTS = [
    ("/api/chat", CHAT),
    ("/api/chat", CHAT | {"stream": False}),
    ("/api/chat", CHAT | {"model": "absent"}),
    ("/api/generate", {"model": "smol", "prompt": "Hello", **SHORT}),
    ("/api/embed", {"model": "minilm", "input": "Hello"}),
    ("/api/embeddings", {"model": "minilm", "prompt": "Hello"}),
    ("/v1/embeddings", {"model": "minilm", "input": "Hello"}),
    ("/v1/completions", {"model": "smol", "prompt": "Hello", **SHORT}),
    ("/v1/completions", {"model": "smol", "prompt": "Hello", "stream": True, **SHORT}),
    ("/v1/models", None),
    ("/api/show", {"model": "smol"}),
    ("/v1/chat/completions", CHAT),
    ("/v1/chat/completions", CHAT | {"model": "absent"}),
    ("/v1/chat/completions", CHAT | {"stream": True}),
    ("/v1/chat/completions", CHAT | {"stream": True, "stream_options": {"include_usage": True}}),
    ("/api/version", None),
    ("/api/tags", None),
    ("/api/ps", None),
]


def fields(value, at=""):
    if isinstance(value, dict):
        return {found for name, inner in value.items() for found in fields(inner, f"{at}.{name}")}
    if isinstance(value, list):
        return {found for inner in value for found in fields(inner, f"{at}[]")}
    return {(at, type(value).__name__ if not isinstance(value, str) or at else value)}


def wire(server, path, body):
    reply = httpx.request(
        "POST" if body else "GET", server.url + path, json=body, timeout=120, trust_env=False
    )
    texts = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
    frames = [text if text == "[DONE]" else json.loads(text) for text in texts]
    return reply.status_code, reply.headers["content-type"].partition(";")[0], frames[0], frames[-1]


@pytest.fixture(scope="module")
def twin(ollama):
    httpx.post(f"{ollama.url}/api/generate", json={"model": "smol"}, timeout=120, trust_env=False)
    with FakeOllama(models=MODELS, loaded=["smol:latest"], profile="0.24", slots=Slots(1)) as fake:
        yield fake


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_the_fake_sends_nothing_that_ollama_does_not(ollama, twin, path, body):
    *fake_head, fake_first, fake_last = wire(twin, path, body)
    *real_head, real_first, real_last = wire(ollama, path, body)
    assert fake_head == real_head
    assert fields(fake_first) <= fields(real_first)
    assert fields(fake_last) <= fields(real_last)


CONTEXT = 256
LONG = "7" * 700  # as many tokens to both
HISTORY = [{"role": role, "content": "7" * 100} for role in ("user", "assistant", "user") * 2]
# The grammar keeps the real model writing for longer than its context.
ENDLESS = {"type": "array", "items": {"enum": ["a b c d", "e f g h"]}, "minItems": 200}


def chat(content, num_predict=1, **fields):
    messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
    options = {"num_predict": num_predict, "num_thread": 1} | fields.pop("options", {})
    # With the grammar, the first token is never the answer's end.
    return {
        "model": "smol",
        "messages": messages,
        "stream": False,
        "options": options,
        "format": ENDLESS,
    } | fields


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A real server and a fake one, with the same small default context."""
    settings = {"OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    runners = Runners(default_context=CONTEXT)
    with (
        Ollama(tmp_path_factory.mktemp("small"), settings, models=["smol", "minilm"]) as real,
        FakeOllama(models=MODELS, profile="0.24", runners=runners, script=Script(tokens=1000)) as fake,
    ):
        yield real, fake


def running(server):
    return {entry["name"]: entry["context_length"] for entry in wire(server, "/api/ps", None)[2]["models"]}


def outcome(server, path, body):
    """The status, the error or the reason for ending, and how much of the context the prompt filled."""
    status, kind, _, last = wire(server, path, body)
    read = last.get("prompt_eval_count") or last.get("usage", {}).get("prompt_tokens", 0)
    context = running(server).get(f"{body['model']}:latest")
    filled = "all" if read == context else "part" if read else "none"
    return status, kind, last.get("error") or last.get("done_reason"), context, filled


IGNORED_ON_V1 = {"truncate": False, "options": {"num_ctx": 1024}}
OVERFLOWS = {
    "one long message is cut": ("/api/chat", chat(LONG)),
    "old messages are dropped": ("/api/chat", chat(HISTORY)),
    "a long message is refused": ("/api/chat", chat(LONG, truncate=False)),
    "a stream is refused": ("/api/chat", chat(LONG, truncate=False, stream=True)),
    "a long history is refused": ("/api/chat", chat(HISTORY, truncate=False)),
    "it is cut without shifting too": ("/api/chat", chat(LONG, shift=False)),
    "a prompt is cut": ("/api/generate", chat([], prompt=LONG)),
    "a prompt is refused": ("/api/generate", chat([], prompt=LONG, truncate=False)),
    "a larger context holds it": ("/api/chat", chat(LONG, truncate=False, options={"num_ctx": 1024})),
    "v1 always cuts": ("/v1/chat/completions", chat(LONG, max_tokens=1, **IGNORED_ON_V1)),
    "an input is cut": ("/api/embed", {"model": "minilm", "input": "a " * 700}),
    "an input is refused": ("/api/embed", {"model": "minilm", "input": "a " * 700, "truncate": False}),
    "the old route fails": ("/api/embeddings", {"model": "minilm", "prompt": "a " * 700}),
    "v1 cuts an input": ("/v1/embeddings", {"model": "minilm", "input": "a " * 700, **IGNORED_ON_V1}),
    "a chat loads": ("/api/chat", chat([], stream=True)),
    "a prompt loads": ("/api/generate", chat([], stream=True)),
    "an embedder loads": ("/api/embed", {"model": "minilm"}),
}


@pytest.mark.parametrize(("path", "body"), OVERFLOWS.values(), ids=OVERFLOWS)
def test_the_fake_fills_its_context_as_ollama_does(small, path, body):
    real, fake = small
    assert outcome(fake, path, body) == outcome(real, path, body)


@pytest.mark.parametrize(("shift", "tokens"), [(False, CONTEXT + 1), (True, None)])
def test_an_answer_ends_with_the_context_unless_it_may_shift(small, shift, tokens):
    for server in small:
        last = wire(server, "/api/chat", chat("7" * 200, 80, shift=shift))[3]
        assert last["done_reason"] == "length"
        assert last["eval_count"] == (tokens - last["prompt_eval_count"] if tokens else 80)
    assert small[1].seen[-1].shifted == shift


def test_a_wait_for_a_slot_is_only_in_the_total_duration(small):
    def outside(last):
        return last["total_duration"] - last["load_duration"] - inside(last)

    def inside(last):
        return last["prompt_eval_duration"] + last["eval_duration"]

    script = Script(tokens=100, pause=0.01)
    with FakeOllama(models=MODELS, script=script, slots=Slots(1)) as fake, ThreadPoolExecutor() as threads:
        for server in (small[0], fake):
            calls = [threads.submit(wire, server, "/api/chat", chat("Hello", 100)) for _ in range(2)]
            first, second = sorted((call.result()[3] for call in calls), key=outside)
            assert outside(second) > outside(first) + inside(first) / 2


def test_the_fake_loads_when_ollama_does(small):
    real, fake = small
    steps = [
        {},
        {"shift": False},
        {"truncate": False},
        {"options": {"num_ctx": CONTEXT}},
        {"options": {"num_ctx": 512}},
        {"options": {"num_ctx": 512, "temperature": 0}},
        {"options": {"num_ctx": 512, "num_batch": 64}},
        {"options": {"num_ctx": 9000}},
        {"options": {"num_ctx": 8192}},
        {},
    ]

    def loads():
        return real.log().count("llama runner started"), len(fake.runners.loads)

    for server in small:
        assert wire(server, "/api/generate", {"model": "smol", "keep_alive": 0})[3]["done_reason"] == "unload"
        wait_for(lambda server=server: "smol:latest" not in running(server), "the unload")
    for step in steps:
        before = loads()
        contexts = [outcome(server, "/api/chat", chat("Hello", **step))[3] for server in small]
        real_loaded, fake_loaded = (now > then for now, then in zip(loads(), before, strict=True))
        assert (fake_loaded, contexts[1]) == (real_loaded, contexts[0]), step
