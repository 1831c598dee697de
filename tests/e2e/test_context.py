"""Long prompts on a real Ollama whose default context is 512 tokens."""

import httpx
import pytest

from tests.gateway.pools import Pool, endpoint, lines, route
from tests.gateway.prompts import CHAT_ROUTES, ROUTES, TOOL, body, prompt_tokens, too_long
from tests.lab.models import SHALLOW, add_shallow
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for

PATIENCE = 300  # seconds

MODEL = SHALLOW
# Each has between 512 and 800 tokens. The estimate takes the CJK text to fit.
PROMPTS = {
    "prose": {"text": "The horses went out to the field by the river. " * 50},
    "digits": {"text": "7" * 540},
    "CJK": {"text": "馬は川のそばの野原へ行った。" * 24},
    "tools": {"text": "Hello", "tools": [TOOL | {"name": f"weather{number}"} for number in range(18)]},
}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    models = ("smol-tools", "minilm")
    with Ollama(tmp_path_factory.mktemp("ollama"), {"OLLAMA_CONTEXT_LENGTH": "512"}, models=models) as server:
        add_shallow(server)
        yield server


@pytest.fixture(scope="module")
def ample(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama"), models=()) as server:
        add_shallow(server)
        yield server


@pytest.fixture(scope="module")
def pool(small, tmp_path_factory):
    options = {"num_ctx": 512}
    routes = [
        route("fixed", MODEL, options=options),
        route("cuts", "smol-tools", options=options, truncate=True),
    ]
    with Pool(tmp_path_factory.mktemp("pool"), [endpoint("a", small), *routes]) as pool:
        pool.http.timeout = PATIENCE
        yield pool


def _unload(pool, model):
    pool.http.post("/api/generate", json={"model": model, "keep_alive": 0}).raise_for_status()
    wait_for(lambda: model not in pool.http.get("/api/ps").text, "the unload")


def _cases(kind):
    return [
        (path, stream) for path in (CHAT_ROUTES if kind == "tools" else ROUTES) for stream in (False, True)
    ]


@pytest.mark.parametrize("kind", PROMPTS)
def test_the_model_reads_as_much_as_in_a_direct_call_with_ample_context(pool, ample, kind):
    _unload(pool, MODEL)
    cases = _cases(kind)
    first = 3 * [*PROMPTS].index(kind) % len(cases)  # each kind grows the context on another route
    for path, stream in cases[first:] + cases[:first]:
        direct = body(path, model=MODEL, longest=1, **PROMPTS[kind])
        expected = prompt_tokens(httpx.post(ample.url + path, json=direct, trust_env=False, timeout=300))
        reply = pool.http.post(path, json=body(path, model=MODEL, longest=1, stream=stream, **PROMPTS[kind]))
        assert 512 < prompt_tokens(reply) == expected, path
        assert reply.headers["x-corral-context"] == "4096"


@pytest.mark.parametrize("kind", PROMPTS)
def test_what_cannot_fit_is_refused_on_every_route(pool, kind):
    for path, stream in _cases(kind):
        reply = pool.http.post(path, json=body(path, model="fixed", stream=stream, **PROMPTS[kind]))
        tokens, limit = too_long(reply, path)
        assert tokens > limit == 512


def test_a_cut_that_was_asked_for_still_gets_its_answer(pool):
    several = {"type": "array", "items": {"type": "integer"}, "minItems": 20}  # so that it cannot end at once
    asked = body("/api/chat", "1 2 " * 300, "cuts", stream=True, longest=8, format=several)
    reply = pool.http.post("/api/chat", json=asked)
    last = lines(reply)[-1]
    assert (reply.headers["x-corral-truncated"], last["prompt_eval_count"]) == ("true", 512)
    assert last["eval_count"] > 1


def test_prompts_of_three_sizes_cause_at_most_three_loads(small, pool):
    _unload(pool, MODEL)
    before = small.log().count("llama runner started")
    # A CPU reads slowly, so the fake takes the long series, and each prompt here is the start of the next.
    for number, size in enumerate([50, 900, 3000, 900, 50, 50]):
        path = CHAT_ROUTES[number % 4]
        reply = pool.http.post(path, json=body(path, " horse" * size, MODEL, longest=1))
        assert size < prompt_tokens(reply) < size + 50
    assert 0 < small.log().count("llama runner started") - before <= 3 * 2  # Ollama says it twice


def test_embeddings_grow_to_the_trained_length(pool):
    def embed(path, count):
        return pool.http.post(path, json={"model": "minilm", "input": "horse " * count})

    assert prompt_tokens(embed("/v1/embeddings", 400)) == 402
    assert too_long(embed("/v1/embeddings", 600), "/v1/embeddings")[1] == 512
    reply = embed("/api/embed", 600)
    assert (reply.headers["x-corral-truncated"], 500 < prompt_tokens(reply) <= 512) == ("true", True)
