"""The token estimate: it depends on what the model reads, and not on how the client wrote it as JSON."""

import base64
import json
import math
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.api.sessions import fit
from corral_gateway.wire.operations import OPERATIONS
from corral_gateway.wire.usage import Usage, estimate_tokens
from tests.gateway.pools import bearer, endpoint, key

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
BLOB = base64.b64encode(random.Random(0).randbytes(30_000)).decode()
URL = f"data:image/png;base64,{BLOB}"

# Each side of every edge in UTF-8, and text that looks like JSON or like an escape.
AWKWARD = [*'\0\n"\\/ \x7f\x80\u07ff\u0800牛\ud7ff\ue000\uffff🐎\U0010ffff', "\\u725b", '"images":["', "\\\\"]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=5), min_size=1, max_size=12).map("".join)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def anthropic_image(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


# A route, and a request with one attachment.
ATTACHED = {
    "generate": ("/api/generate", lambda x: {"system": "images", "images": [x], "prompt": "What?"}),
    "chat": ("/api/chat", lambda x: {"tools": [{}], "messages": [{"content": "What?", "images": [x]}]}),
    "capitals": ("/api/chat", lambda x: {"Messages": [{"Content": "What?", "Images": [x]}]}),
    "image_url": (CHAT, lambda x: {"messages": user({"image_url": {"url": f"data:image/png;base64,{x}"}})}),
    "audio": (CHAT, lambda x: {"messages": user({"input_audio": {"data": x, "format": "wav"}})}),
    "file": (CHAT, lambda x: {"messages": user({"file": {"file_data": x}})}),
    "input_image": (RESPONSES, lambda x: {"input": user({"image_url": f"data:image/png;base64,{x}"})}),
    "tool output": (RESPONSES, lambda x: {"input": [{"output": [{"image_url": x}]}]}),
    "anthropic": (MESSAGES, lambda x: {"system": "Hi", "messages": user(anthropic_image(x))}),
    "tool result": (MESSAGES, lambda x: {"messages": user({"content": [anthropic_image(x)]})}),
}


def estimate(path, fields, write=json.dumps):
    return estimate_tokens(OPERATIONS[path].read(write({"model": "m"} | fields).encode(), b"").prompt)


def written_any_way(value, rng):
    """JSON with a random choice of escape for each character, and random white space."""

    def character(c):
        units = c.encode("utf-16-be").hex()
        units = rng.choice([units, units.upper()])
        escaped = "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4))
        return rng.choice([escaped, "\\/" if c == "/" else json.dumps(c)[1:-1], plain(c)[1:-1]])

    def write(value):
        if isinstance(value, dict):
            text = "{" + ",".join(f"{write(name)}:{write(item)}" for name, item in value.items()) + "}"
        elif isinstance(value, list):
            text = "[" + ",".join(map(write, value)) + "]"
        else:
            text = '"' + "".join(map(character, value)) + '"'
        return rng.choice(["", " ", "\r\n\t"]) + text + rng.choice(["", "    "])

    return write(value)


def plain(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@pytest.mark.parametrize("path", [path for path in OPERATIONS if "audio" not in path])
@given(text=texts.filter(bool), seed=st.integers())
def test_neither_escapes_nor_white_space_change_an_estimate(path, text, seed):
    values = {"messages": [{"role": "user", "content": text}], "tools": [{"description": text}]}
    fields = values | dict.fromkeys(["system", "prompt", "suffix", "input", "instructions"], text)
    rng = random.Random(seed)
    assert estimate(path, fields, lambda body: written_any_way(body, rng)) == estimate(path, fields, plain)


@given(texts.filter(bool), st.integers(1, 300))
def test_prompts_chats_and_long_output_have_one_size_rule(text, times):
    text *= 17 * times
    size, usage = len(text.encode()), Usage()
    usage.count_output(text)
    assert estimate("/api/generate", {"prompt": text}) == math.ceil((size + len('""')) / 4)
    assert fit.text_tokens(text) == usage.estimated_completion == math.ceil(size / 4)


@given(st.lists(st.sampled_from(["a", " information", "牛牛牛", "🐎", "\n"])))
def test_a_short_piece_of_output_is_one_token(pieces):
    usage = Usage()
    for piece in pieces:
        usage.count_output(piece)
    assert usage.estimated_completion == len(pieces)


@pytest.mark.parametrize("kind", ATTACHED)
def test_an_attachment_counts_the_same_at_any_size_and_however_it_is_escaped(kind):
    path, request = ATTACHED[kind]
    small = estimate(path, request("AAAA"))
    assert 768 < small < 768 + 40
    assert estimate(path, request(BLOB)) == small
    assert estimate(path, request(BLOB), lambda body: written_any_way(body, random.Random(0))) == small


@pytest.mark.parametrize("images", [None, [], ["AAAA"], [BLOB] * 3])
def test_each_image_counts(images):
    assert estimate("/api/generate", {"images": images}) // 768 == len(images or ())
    assert estimate("/api/chat", {"messages": [{"images": images}] * 2}) // 768 == 2 * len(images or ())


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/generate", {"prompt": BLOB}),
        ("/api/generate", {"prompt": "a" * len(BLOB)}),
        ("/api/generate", {"prompt": URL}),
        ("/api/generate", {"system": "images", "prompt": json.dumps({"images": [BLOB]})}),
        ("/api/embed", {"input": ["images", BLOB]}),
        ("/api/chat", {"messages": [{"content": f"Decode this,{BLOB}"}]}),
        ("/api/chat", {"messages": [{"tool_calls": [{"function": {"arguments": {"images": [BLOB]}}}]}]}),
        ("/api/chat", {"tools": [{"function": {"parameters": {"images": [BLOB]}}}]}),
        (CHAT, {"messages": user({"type": "text", "text": URL})}),
        (MESSAGES, {"messages": user({"type": "document", "source": {"type": "text", "data": BLOB}})}),
        (MESSAGES, {"messages": user({"type": "tool_use", "input": anthropic_image(BLOB)})}),
    ],
)
def test_what_the_model_reads_as_text_is_text_whatever_it_looks_like(path, fields):
    assert estimate(path, fields) == pytest.approx(len(BLOB) / 4, abs=40)


@given(st.binary() | st.text('[]{}":,\\u0d8 ').map(str.encode))
def test_any_bytes_have_an_estimate(junk):
    assert 0 <= estimate_tokens(junk) <= len(junk)


@pytest.mark.parametrize(
    "prompt",
    [
        lambda: b'"%s"' % (b"\\" * 2**22),
        lambda: b'"%s"' % (rb"\ud83d\udc0e" * 2**18),
        lambda: b'"images":[%s""]' % (b'"",' * 2**20),
        lambda: b"[%s{}]" % (b'{"content":[{"images":["a"]}]},' * 2**16),
        lambda: b'[{"content":' * 120 + b'"%s"' % (b"a" * 2**24) + b"}]" * 120,
    ],
    ids=["backslashes", "surrogates", "images", "messages", "nesting"],
)
def test_a_prompt_of_any_shape_is_estimated_in_a_few_passes(prompt):
    prompt, began = prompt(), time.thread_time()
    assert estimate_tokens(prompt) > 2**17
    assert time.thread_time() - began < 1


def test_counting_and_quotas_see_escaped_text_at_its_real_size(serve, fake):
    pool = serve(endpoint("a", fake()), key("ann", tokensPerMinute="100000"))
    body = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": "牛" * 21_000}]}
    escaped, raw = (
        pool.http.post(f"{MESSAGES}/count_tokens", content=write(body), headers=bearer("ann")).json()
        for write in (json.dumps, plain)
    )
    assert escaped == raw == {"input_tokens": pytest.approx(15_750, abs=20)}
    reply = pool.http.post(CHAT, content=json.dumps(body), headers=bearer("ann"))
    assert int(reply.headers["x-ratelimit-remaining-tokens"]) == pytest.approx(100_000 - 15_750, abs=20)
