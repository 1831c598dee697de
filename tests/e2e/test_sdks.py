"""The official SDKs, unchanged, through a gateway to real Ollama. Every count is held to the reply's own."""

import json
import secrets
from contextlib import contextmanager
from types import SimpleNamespace

import ollama as ollama_sdk
import openai
import pytest

from tests.lab.corral import Gateway
from tests.lab.processes import wait_for
from tests.lab.tools import ROOT

# The openai SDK marks /v1/completions as deprecated, but Ollama serves it.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY = secrets.token_urlsafe(32)
PROMPT = "Name three animals that live on a farm."
MESSAGES = [{"role": "user", "content": PROMPT}]
OPTIONS = {"temperature": 0, "num_predict": 12}
V1_OPTIONS = {"temperature": 0, "max_tokens": 12}
NAMES = {
    f"{name}:latest"
    for name in ("chat", "gpt-4o-mini", "embed", "smol", "smol-q8", "smol-tools", "smol-think", "minilm")
}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, ollama, second_ollama):
    workdir = tmp_path_factory.mktemp("sdks")
    key = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "app", "labels": {"corral.dev/secret": "api-key"}},
        "stringData": {"key": KEY},
    }
    (workdir / "key.yaml").write_text(json.dumps(key))
    endpoints = ["--endpoint", ollama.url, "--endpoint", second_ollama.url]
    with Gateway(workdir, *endpoints, "-f", ROOT / "examples/routes.yaml", "-f", "key.yaml") as gateway:
        yield gateway


@pytest.fixture
def native(gateway):
    with ollama_sdk.Client(
        gateway.url, headers={"Authorization": f"Bearer {KEY}"}, trust_env=False
    ) as client:
        yield client


@pytest.fixture
def v1(gateway):
    with openai_client(gateway.url, KEY) as client:
        yield client


def openai_client(url, key):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=transport)


@contextmanager
def metered(gateway, source="reported"):
    """Gives the prompt and completion tokens that the gateway charged to our key during the block."""

    def totals():
        wait_for(lambda: gateway.metric("corral_inflight_requests") == 0, "requests to end")
        return [
            gateway.metric("corral_tokens_total", key="app", source=source, type=kind)
            for kind in ("prompt", "completion")
        ]

    before, charged = totals(), SimpleNamespace()
    yield charged
    charged.tokens = tuple(after - earlier for after, earlier in zip(totals(), before, strict=True))
    assert charged.tokens[0] > 0


@pytest.mark.parametrize("model", ["smol", "chat", "chat:latest", "gpt-4o-mini"])
def test_ollama_chat(gateway, native, model):
    with metered(gateway) as charged:
        reply = native.chat(model, MESSAGES, options=OPTIONS)
    assert reply.done and reply.message.content
    assert reply.model == model
    assert charged.tokens == (reply.prompt_eval_count, reply.eval_count)


def test_ollama_chat_stream(gateway, native):
    with metered(gateway) as charged:
        *parts, last = native.chat("chat", MESSAGES, options=OPTIONS, stream=True)
    assert len(parts) > 1 and "".join(part.message.content for part in parts)
    assert last.done
    assert {part.model for part in [*parts, last]} == {"chat"}
    assert charged.tokens == (last.prompt_eval_count, last.eval_count)


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_generate(gateway, native, stream):
    with metered(gateway) as charged:
        reply = native.generate("chat", PROMPT, options=OPTIONS, stream=stream)
        parts = list(reply) if stream else [reply]
    assert "".join(part.response for part in parts)
    assert charged.tokens == (parts[-1].prompt_eval_count, parts[-1].eval_count)


def test_ollama_embed(gateway, native, ollama):
    texts = ["a horse", "a herd of cattle"]
    with metered(gateway) as charged:
        reply = native.embed("embed", texts)
    with ollama_sdk.Client(ollama.url, trust_env=False) as direct:
        expected = direct.embed("minilm", texts).embeddings
    assert reply.embeddings == [pytest.approx(vector, abs=1e-4) for vector in expected]
    assert charged.tokens == (reply.prompt_eval_count, 0)


def test_ollama_embeddings_has_no_counts_so_they_are_estimated(gateway, native):
    with metered(gateway, source="estimated") as charged:
        reply = native.embeddings("embed", "a herd of cattle")
    assert len(reply.embedding) == 384
    assert charged.tokens[1] == 0


def test_ollama_list_names_each_model_and_route_once(native):
    assert sorted(model.model for model in native.list().models) == sorted(NAMES)


def test_ollama_show_follows_a_route(native):
    assert native.show("chat").capabilities == ["completion"]
    assert native.show("embed").capabilities == ["embedding"]


def test_ollama_ps_shows_a_model_in_use(native):
    native.chat("smol", MESSAGES, options=OPTIONS)
    wait_for(lambda: "smol:latest" in [model.model for model in native.ps().models], "smol in /api/ps")


def test_ollama_errors(gateway, native):
    with pytest.raises(ollama_sdk.ResponseError, match="not found") as unknown:
        native.chat("nothing", MESSAGES)
    assert unknown.value.status_code == 404

    wrong_key = {"Authorization": "Bearer wrong"}
    with (
        ollama_sdk.Client(gateway.url, headers=wrong_key, trust_env=False) as stranger,
        pytest.raises(ollama_sdk.ResponseError) as refused,
    ):
        stranger.chat("chat", MESSAGES)
    assert refused.value.status_code == 401


def test_openai_chat(gateway, v1):
    with metered(gateway) as charged:
        reply = v1.chat.completions.create(model="gpt-4o-mini", messages=MESSAGES, **V1_OPTIONS)
    assert reply.choices[0].message.content
    assert reply.model == "gpt-4o-mini"
    assert charged.tokens == (reply.usage.prompt_tokens, reply.usage.completion_tokens)


def test_openai_completion(gateway, v1):
    with metered(gateway) as charged:
        reply = v1.completions.create(model="chat", prompt=PROMPT, **V1_OPTIONS)
    assert reply.choices[0].text
    assert charged.tokens == (reply.usage.prompt_tokens, reply.usage.completion_tokens)


def chat_stream(client, model, **extra):
    return list(
        client.chat.completions.create(model=model, messages=MESSAGES, stream=True, **V1_OPTIONS, **extra)
    )


def completion_stream(client, model, **extra):
    return list(client.completions.create(model=model, prompt=PROMPT, stream=True, **V1_OPTIONS, **extra))


@pytest.mark.parametrize("stream", [chat_stream, completion_stream])
def test_openai_stream_that_asks_for_usage(gateway, v1, stream):
    with metered(gateway) as charged:
        *parts, last = stream(v1, "chat", stream_options={"include_usage": True})
    assert len(parts) > 1 and parts[-1].choices[0].finish_reason
    assert last.choices == []
    assert charged.tokens == (last.usage.prompt_tokens, last.usage.completion_tokens)


@pytest.mark.parametrize("stream", [chat_stream, completion_stream])
def test_openai_stream_that_does_not_ask_for_usage_is_counted_and_unchanged(gateway, v1, ollama, stream):
    with openai_client(ollama.url, "unused") as direct:
        expected = stream(direct, "smol")
        usage = stream(direct, "smol", stream_options={"include_usage": True})[-1].usage
    with metered(gateway) as charged:
        parts = stream(v1, "chat")
    if stream is chat_stream:  # Corral names the role once
        for part in expected[1:]:
            part.choices[0].delta.role = None
    assert [part.choices[0].model_dump() for part in parts] == [
        part.choices[0].model_dump() for part in expected
    ]
    assert not any(part.usage for part in parts)
    assert charged.tokens == (usage.prompt_tokens, usage.completion_tokens)


def test_openai_embeddings(gateway, v1):
    with metered(gateway) as charged:
        reply = v1.embeddings.create(model="embed", input=["a horse", "a herd of cattle"])
    assert [len(item.embedding) for item in reply.data] == [384, 384]
    assert charged.tokens == (reply.usage.prompt_tokens, 0)


def test_openai_list(v1):
    assert sorted(model.id for model in v1.models.list()) == sorted(NAMES)


def test_openai_errors(gateway, v1):
    with pytest.raises(openai.NotFoundError, match="not found"):
        v1.chat.completions.create(model="nothing", messages=MESSAGES)
    with openai_client(gateway.url, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()
