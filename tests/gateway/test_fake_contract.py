"""Whatever the fake sends, real Ollama sends too: the same status, content type, fields and types."""

import json

import httpx
import pytest

from tests.gateway.pools import HELLO
from tests.lab.fake_ollama import FakeOllama

SHORT = {"options": {"num_predict": 3}, "max_tokens": 3}
CHAT = {"model": "smol", "messages": HELLO, **SHORT}
REQUESTS = [
    ("/api/chat", CHAT),
    ("/api/chat", CHAT | {"stream": False}),
    ("/api/chat", CHAT | {"model": "absent"}),
    ("/api/generate", {"model": "smol", "prompt": "Hello", **SHORT}),
    ("/api/embed", {"model": "minilm", "input": "Hello"}),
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
    with FakeOllama(models=["smol:latest", "minilm:latest"], loaded=["smol:latest"]) as fake:
        yield fake


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_the_fake_sends_nothing_that_ollama_does_not(ollama, twin, path, body):
    *fake_head, fake_first, fake_last = wire(twin, path, body)
    *real_head, real_first, real_last = wire(ollama, path, body)
    assert fake_head == real_head
    assert fields(fake_first) <= fields(real_first)
    assert fields(fake_last) <= fields(real_last)
