"""What servers report of their work, as the scheduler and the metrics get it."""

import json

import pytest

from corral_gateway.inference import metering
from corral_gateway.scheduling.speed import Timing
from corral_gateway.wire.anthropic import AnthropicReply
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.ollama import OllamaReply
from corral_gateway.wire.openai import OpenAIReply
from tests.gateway.pools import endpoint
from tests.lab.fake_ollama import PROMPT_TOKENS

DONE = {"done": True, "prompt_eval_count": 8}
DURATIONS = {"total_duration": 9 * 10**9, "load_duration": 10**9, "prompt_eval_duration": 2 * 10**9}
USAGE = {"prompt_tokens": 8, "completion_tokens": 1}


def cached(count):
    return {"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": count}}}


@pytest.mark.parametrize(
    ("reader", "body", "expected"),
    [
        (OllamaReply, DONE, Timing()),
        (OllamaReply, DONE | DURATIONS | {"eval_duration": 3 * 10**9}, Timing(1, 2, 3, 9)),
        (OllamaReply, DONE | DURATIONS | {"eval_duration": 2**63 - 1}, Timing()),
        (OllamaReply, DONE | DURATIONS | {"prompt_eval_duration": -1}, Timing()),
        (OllamaReply, DONE | DURATIONS | {"total_duration": 10**400}, Timing()),
        (OllamaReply, DONE | {"prompt_eval_cached_count": 6}, Timing(cached_share=0.75)),
        (OllamaReply, DONE | {"prompt_eval_cached_count": 0}, Timing(cached_share=0)),
        (OllamaReply, DONE | {"prompt_eval_cached_count": 9}, Timing()),
        (OllamaReply, {"done": True, "prompt_eval_cached_count": 0}, Timing()),
        (OpenAIReply, {"usage": USAGE}, Timing()),
        (OpenAIReply, cached(2), Timing(cached_share=0.25)),
        (OpenAIReply, cached(0) | {"timings": {"cache_n": 4}}, Timing(cached_share=0)),
        (OpenAIReply, {"usage": USAGE, "timings": {"cache_n": 4}}, Timing(cached_share=0.5)),
        (OpenAIReply, {"usage": USAGE, "timings": {"cache_n": -1}}, Timing()),
        (OpenAIReply, {"usage": USAGE, "timings": "slow"}, Timing()),
        (OpenAIReply, cached("2"), Timing()),
        (
            AnthropicReply,
            {"usage": {"input_tokens": 2, "cache_read_input_tokens": 6}},
            Timing(cached_share=0.75),
        ),
    ],
)
def test_a_timing_has_what_the_server_reports_and_no_more(reader, body, expected):
    reply = reader(ParsedRequest({}, "m", False, b""), "m")
    reply.plain(json.dumps(body).encode())
    assert metering.timing(reply) == expected


@pytest.mark.parametrize("protocol", ["Ollama", "OpenAI"])
def test_the_metric_of_cached_tokens_takes_the_servers_count(fake, serve, protocol):
    pool = serve(endpoint("a", fake(profile="new", loaded=["m:latest"]), protocol=protocol))
    for path in ("/api/chat", "/v1/chat/completions"):
        for stream in (True, False):
            assert pool.chat(path=path, stream=stream).is_success
    hits, misses = (pool.metric("corral_prefix_tokens_total", result=result) for result in ("hit", "miss"))
    assert (hits, hits + misses) == (4 * (PROMPT_TOKENS // 2), 4 * PROMPT_TOKENS)
