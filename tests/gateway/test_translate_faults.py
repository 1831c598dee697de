"""An OpenAI-style server that fails, behind a real gateway."""

import ollama as ollama_sdk
import pytest
from aiohttp import web

from tests.gateway.pools import HELLO, endpoint
from tests.lab.fake_ollama import Script


async def only_chat_completions(request):
    if request.path == "/v1/models":
        return web.json_response({"data": [{"id": "m"}]})
    return None if request.path == "/v1/chat/completions" else web.Response(status=404, text="Not Found")


@pytest.fixture
def backend(fake):
    return fake(intercept=only_chat_completions)


@pytest.fixture
def gateway(serve, backend):
    return serve(endpoint("a", backend, protocol="OpenAI"))


@pytest.mark.parametrize("ending", ["cut", "silent"])
def test_a_stream_that_ends_early_raises_and_is_estimated(gateway, backend, ending):
    backend.script = Script(tokens=20, pause=0.005, ending=ending)
    parts = []
    with (
        ollama_sdk.Client(gateway.url, trust_env=False) as client,
        pytest.raises(ollama_sdk.ResponseError, match="failed"),
    ):
        parts.extend(client.chat("m", HELLO, stream=True))
    assert parts and not any(part.done for part in parts)
    assert gateway.metric("corral_tokens_total", source="estimated", type="completion") == len(parts)
    assert gateway.metric("corral_tokens_total", source="reported") == 0


def test_a_route_that_the_server_lacks_is_translated_or_else_named(gateway):
    for path in ("/v1/responses", "/v1/messages"):
        assert "t0 t1 t2" in gateway.chat(path=path, input="Hello", max_tokens=5).text
    reply = gateway.chat(path="/v1/completions", prompt="Hello")
    assert reply.status_code == 501
    assert "does not serve /v1/completions" in reply.json()["error"]["message"]


def test_errors_have_ollamas_shape(gateway, backend):
    refused = gateway.http.post("/api/generate", json={"model": "m", "prompt": "a", "suffix": "b"})
    assert (refused.status_code, backend.seen) == (400, [])
    assert "'suffix'" in refused.json()["error"]

    backend.script = Script(status=400, error="no such role")
    reply = gateway.chat()
    assert (reply.status_code, reply.json()) == (400, {"error": "no such role"})
