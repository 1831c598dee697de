"""Which OpenAI-style servers an answer may go on at, through a real gateway."""

import pytest

from corral_gateway.wire.slices import WHOLE_COPY_BYTES
from tests.gateway.pools import endpoint, pods, route
from tests.gateway.test_openai_continuation import text_of
from tests.gateway.translating import CHAT
from tests.lab.fake_engine import FakeEngine

NO_WAIT = {"unavailable": 0}


def dying(**fields):
    return FakeEngine(**fields, cuts=[4], dies=True)


def two_endpoints(fake, first, second):
    engines = enumerate((first, second))
    return [endpoint(f"e{n}", fake(intercept=each), protocol="OpenAI", priority=n) for n, each in engines]


def test_it_goes_on_at_a_llama_cpp_with_the_same_file_in_another_folder(fake, serve):
    pool = serve(*two_endpoints(fake, dying(), FakeEngine(model_path=r"C:\llm\m.gguf")))
    reply = pool.chat(path=CHAT, stream=True)
    assert text_of(reply.content) == "Paris is big."
    assert pool.metric("corral_resumes_total", outcome="resumed", ollama_endpoint="e0") == 1
    assert pool.metric("corral_tokens_total", type="completion", source="reported") == len("Paris is big.")


def test_it_goes_on_with_a_body_that_is_read_off_the_event_loop(fake, serve):
    pool = serve(*two_endpoints(fake, dying(), FakeEngine()))
    reply = pool.chat(path=CHAT, stream=True, user="a " * (WHOLE_COPY_BYTES // 2))
    assert text_of(reply.content) == "Paris is big."
    assert pool.metric("corral_resumes_total", outcome="resumed") == 1


def test_it_goes_on_at_another_pod_of_vllm(fake, serve):
    cuts = [4]  # for whichever is asked first
    servers = [fake(intercept=FakeEngine("vllm", cuts=cuts)) for _ in range(2)]
    pool = serve(*pods("v", *servers, protocol="OpenAI"))
    assert text_of(pool.chat(path=CHAT, stream=True).content) == "Paris is big."
    assert all(server.intercept.seen for server in servers)


@pytest.mark.parametrize(
    ("first", "other"),
    [
        ({}, {"size": 101}),
        ({}, {"model_path": "/models/m-tuned.gguf"}),
        ({"model_path": None}, {"model_path": None}),
        ({}, {"name": "vllm"}),
        ({"name": "vllm"}, {"name": "vllm"}),
    ],
)
def test_the_same_name_is_not_enough(fake, serve, first, other):
    second = FakeEngine(**other)
    pool = serve(*two_endpoints(fake, dying(**first), second), route("chat", "m", timeouts=NO_WAIT))
    assert "was not resumed" in pool.chat("chat", CHAT, stream=True).text
    assert (pool.metric("corral_resumes_total", outcome="no_server"), second.seen) == (1, [])


def test_a_routes_other_backend_is_another_model(fake, serve):
    second = FakeEngine()
    manifests = [
        endpoint(name, fake(intercept=engine), {"tuned": name}, protocol="OpenAI")
        for name, engine in (("a", dying()), ("b", second))
    ]
    backends = [
        {"model": "m", "priority": number, "endpointSelector": {"matchLabels": {"tuned": name}}}
        for number, name in enumerate("ab")
    ]
    pool = serve(*manifests, route("chat", *backends, timeouts=NO_WAIT))
    assert "was not resumed" in pool.chat("chat", CHAT, stream=True).text
    assert not second.seen


@pytest.mark.parametrize("owner", ["openai", "organization_owner"])
def test_a_server_of_another_kind_is_asked_nothing_more(fake, serve, owner):
    engines = FakeEngine(owner, cuts=[4]), FakeEngine(owner)
    pool = serve(*two_endpoints(fake, *engines))
    text = pool.chat(path=CHAT, stream=True).text
    assert "was not resumed" in text and "[DONE]" not in text
    assert pool.metric("corral_resumes_total", outcome="unsupported") == 1
    assert [len(engine.seen) for engine in engines] == [1, 0]
