"""What a client gets, and what is counted, does not depend on where the network cut the stream."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.wire.body import read_fields
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.operations import OPERATIONS
from tests.gateway.streams import BY_PATH, PROMPT_TOKENS
from tests.lab.fake_ollama.profiles import OPTIONAL_ROUTES

every_dialect = pytest.mark.parametrize("path", BY_PATH)
AWKWARD = ["é", "牛", "🐎", "\u2028", "\r\n\r\n", "data: [DONE]\n\n", '"model":"x"', "\\"]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(min_size=1, max_size=5), min_size=1, max_size=5)
cuts = st.lists(st.floats(0, 1), max_size=12)


def split(stream, shares):
    places = [0, *sorted(int(share * len(stream)) for share in shares), len(stream)]
    return [stream[start:end] for start, end in itertools.pairwise(places)]


def read(path, pieces, server_model="m"):
    fields = read_fields(b'{"stream_options":{"include_usage":true}}')
    reply = OPERATIONS[path].reply(ParsedRequest(fields, "m", True, b""), server_model)
    out = b"".join(reply.feed(piece) for piece in [*pieces, reply.frame_end])
    usage = reply.usage
    return {
        "out": out,
        "finished": reply.finished,
        "failure": reply.failure,
        "counts": (usage.prompt, usage.completion),
        "pieces": usage.pieces,
        "estimate": usage.estimated_completion,
    }


def test_every_kind_of_reply_is_covered():
    """test_optional_routes.py splits the streams of the routes that only some servers have."""
    covered = {OPERATIONS[path].reply for path in (*BY_PATH, *OPTIONAL_ROUTES)}
    assert covered == {each.reply for each in OPERATIONS.values() if not each.embeds}


@every_dialect
@given(texts=texts, cuts=cuts, server_model=st.sampled_from(["m", "real:7b"]), crlf=st.booleans())
def test_a_whole_stream_passes_with_only_the_model_renamed(path, texts, cuts, server_model, crlf):
    stream = b"".join(BY_PATH[path](texts, server_model)).replace(b"\n", b"\r\n" if crlf else b"\n")
    result = read(path, split(stream, cuts), server_model)
    assert result["out"] == b"".join(BY_PATH[path](texts, "m"))
    assert (result["finished"], result["failure"]) == (True, None)
    assert (result["counts"], result["pieces"]) == ((PROMPT_TOKENS, len(texts)), len(texts))


@every_dialect
def test_a_split_at_any_byte_changes_nothing(path):
    stream = b"".join(BY_PATH[path](AWKWARD, "real:7b"))
    whole = read(path, [stream], "real:7b")
    assert "🐎".encode() in whole["out"]
    assert read(path, [bytes([byte]) for byte in stream], "real:7b") == whole
    for place in range(len(stream)):
        assert read(path, [stream[:place], stream[place:]], "real:7b") == whole


@every_dialect
@given(texts=texts, cuts=cuts, kept=st.floats(0, 1))
def test_a_stream_that_stops_early_never_looks_finished(path, texts, cuts, kept):
    content = b"".join(BY_PATH[path](texts)).rstrip()
    stream = content[: int(kept * (len(content) - 1))]
    result = read(path, split(stream, cuts))
    assert result == read(path, [stream])
    assert not result["finished"]


@every_dialect
@given(texts=texts, cuts=cuts, place=st.floats(0, 1), noise=st.binary(max_size=8) | st.just(b"\n\n\n"))
def test_a_damaged_stream_is_read_the_same_way(path, texts, cuts, place, noise):
    stream = noise.join(split(b"".join(BY_PATH[path](texts, "real:7b")), [place]))
    assert read(path, split(stream, cuts), "real:7b") == read(path, [stream], "real:7b")
