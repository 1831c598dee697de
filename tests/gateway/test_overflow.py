"""Reading a server's refusal of a long prompt, and cutting one."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.errors import PromptTooLong
from corral_gateway.wire import anthropic, ollama, openai
from corral_gateway.wire.body import encode, read_fields
from corral_gateway.wire.cutting import shortened
from corral_gateway.wire.overflow import Overflow, read_overflow

texts = st.text(st.sampled_from('ab "\n語🐎'), min_size=1, max_size=300)
messages = st.builds(dict, role=st.sampled_from(["system", "user", "assistant", "tool"]), content=texts)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("the input length exceeds the context length", (None, None)),
        (
            "request (900 tokens) exceeds the available context size (512 tokens), try increasing it",
            (900, 512),
        ),
        ("input (900 tokens) is too large to process. increase it (current batch size: 512)", (900, 512)),
        ("This model's maximum context length is 512 tokens", (None, 512)),
        (
            "The maximum context length is 512 tokens. However, your messages resulted in 900 tokens.",
            (900, 512),
        ),
        ("The prompt (length 900) is longer than the maximum model length of 512.", (900, 512)),
        (
            "'max_tokens' is too large: the maximum context length is 512 tokens and it has 90 input tokens",
            None,
        ),
        ("m does not support tools", None),
        ("no memory for this context size", None),
    ],
)
def test_a_servers_words_for_a_long_prompt(message, expected):
    assert read_overflow(message) == (expected and Overflow(*expected))


@given(st.integers(1, 10**7), st.integers(1, 10**7), st.sampled_from([ollama, openai, anthropic]))
def test_one_gateway_reads_the_refusal_of_another(limit, excess, module):
    reply = module.DIALECT.error_body(PromptTooLong(limit + excess, limit))
    assert read_overflow(reply.decode()) == Overflow(limit + excess, limit)


def _cut(share, **fields):
    return json.loads(encode(shortened(read_fields(json.dumps(fields).encode()), share)))


@given(st.lists(messages, min_size=1, max_size=12), st.floats(0, 1))
def test_a_chat_loses_its_oldest_words_and_no_system_message(history, share):
    *kept, last = _cut(share, messages=history)["messages"]
    assert last["content"] and history[-1]["content"].endswith(last["content"])
    others = [message for message in kept if message["role"] != "system"]
    assert len(kept) - len(others) == sum(message["role"] == "system" for message in history[:-1])
    earlier = [message for message in history[:-1] if message["role"] != "system"]
    assert others == earlier[len(earlier) - len(others) :]
    assert not others or (others[0]["role"] != "tool" and last == history[-1])


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_about_the_share_is_kept(share):
    history = [{"role": "user", "content": "word " * 20}] * 100
    assert len(_cut(share, messages=history)["messages"]) == pytest.approx(100 * share, abs=5)
    assert len(_cut(share, prompt="word " * 2000)["prompt"]) == pytest.approx(10_000 * share, abs=20)
    after = _cut(share, context=[*range(1000, 2000)], prompt="And?")
    assert (after["context"][-1], after["prompt"]) == (1999, "And?")
    assert len(after["context"]) == pytest.approx(1000 * share, abs=5)
