"""Wherever a stream is cut, its client gets the uninterrupted answer, or a start of it and an error.

These run the wire layer in process, against the fake's model, as a gateway would be too slow for every byte.
"""

import asyncio
import json
from dataclasses import dataclass

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.errors import CannotResume
from corral_gateway.wire import operations
from corral_gateway.wire.body import encode
from corral_gateway.wire.continuation import cut_answer
from corral_gateway.wire.continuation.templates import ModelFormat
from corral_gateway.wire.dialect import Destination
from tests.gateway.prompts import CHAT_ROUTES, ROUTES, TOOL, body
from tests.gateway.resuming import QUESTION, WRITERS, frames, mostly_slow, said
from tests.lab.fake_ollama import PROFILES, FakeOllama, Template, Writer
from tests.lab.fake_ollama.context import Context
from tests.lab.fake_ollama.generation import Generation
from tests.lab.fake_ollama.prompts import Controls
from tests.lab.fake_ollama.replies import OllamaWire, compact


@dataclass
class Call:
    writer: Writer
    path: str
    request: dict

    def outbound(self):
        operation = operations.OPERATIONS[self.path]
        request = operation.read(json.dumps(self.request).encode(), b"application/json")
        to = Destination("m:latest", "Ollama", {}, None, "medium", False, self.writer.capabilities, None)
        return operations.outbound(operation, request, to)

    def reply(self, path, request):
        """The body of the server's reply."""
        fields, profile = json.loads(request), PROFILES[FakeOllama.default_profile]
        wire = OllamaWire(fields, profile, chat=path == "/api/chat")
        generation = Generation(self.writer, wire, Context(4096, profile, Controls.of(path, fields)))
        if fields.get("_debug_render_only"):
            return compact(generation.rendering())
        if fields.get("stream") is False:
            return compact(generation.plain(*generation.run()))
        return b"".join(compact(line) + b"\n" for line in generation.lines(*generation.run()))

    def upstream(self):
        outbound = self.outbound()
        return self.reply(outbound.path, outbound.body)

    async def stream(self, *offsets):
        """The client's stream, if the servers' are cut at these offsets; and why it was not resumed."""

        async def ask(path, fields):
            return self.reply(path, encode(fields))

        template = self.writer.template
        model = ModelFormat(True, bool(template.opens_thinking), template.source)
        original = outbound = self.outbound()
        out = b""
        for offset in (*offsets, None):
            outbound.reply.begin(b"application/x-ndjson")
            out += outbound.reply.feed(self.reply(outbound.path, outbound.body)[:offset])
            if outbound.reply.finished:
                return out.decode(), None
            try:
                outbound = await cut_answer(self.outbound(), original.reply, model).continuation(ask)
            except CannotResume as refusal:
                return out.decode(), refusal.outcome
            if isinstance(outbound, bytes):
                return (out + outbound).decode(), None
        raise AssertionError("a stream that was not cut did not end")


def call(model, path="/api/chat", **fields):
    writer = WRITERS[f"{model}:latest"] if isinstance(model, str) else model
    return Call(writer, path, body(path, QUESTION, stream=True, **fields))


async def refusals(call, offsets):
    """Checks the stream for a cut at each offset, and returns the reasons of those that were not resumed."""
    whole, found = frames((await call.stream())[0]), []
    for offset in offsets:
        stream, refusal = await call.stream(offset)
        got = frames(stream)
        assert got == (whole[: len(got)] if refusal else whole), offset
        found.append(refusal)
    return found


def line_ends(call):
    """The offsets after each line but the last."""
    return [at + 1 for at, byte in enumerate(call.upstream()[:-1]) if byte == ord("\n")]


def next_line(stream, offset):
    return json.loads(stream[offset:].partition(b"\n")[0])


async def test_plain_text_goes_on_from_every_byte():
    plain = call(Writer(text='É # 馬🐎 "x"\n#'))
    assert "🐎".encode() in plain.upstream()
    assert set(await refusals(plain, range(len(plain.upstream())))) == {None}


@pytest.mark.slow
@pytest.mark.parametrize("path", ROUTES)
async def test_each_dialect_goes_on_from_every_byte(path):
    thinks = call(Writer(text="É # 馬🐎", thought="ü < #\n", template=Template(opens_thinking="model")), path)
    assert set(await refusals(thinks, range(len(thinks.upstream())))) == {None}


@pytest.mark.parametrize("model", ["m", "closed", "thinks", "prompted"])
@pytest.mark.parametrize("path", mostly_slow(ROUTES))
async def test_an_answer_with_no_tools_goes_on_from_every_line(path, model):
    asked = call(model, path)
    assert set(await refusals(asked, line_ends(asked))) == {None}


@pytest.mark.parametrize(
    ("model", "outcomes"),
    [
        ("m", [None]),
        ("calls", [None, "tool_call"]),
        ("agent", ["template", None, "tool_call"]),  # inside thinking, in the text, and after the call
        ("closed", ["template"]),
        ("bare", ["template"]),
    ],
)
@pytest.mark.parametrize("path", mostly_slow(CHAT_ROUTES))
async def test_an_answer_with_tools_goes_on_only_where_that_is_provably_right(path, model, outcomes):
    asked = call(model, path, tools=[TOOL])
    upstream = asked.upstream()
    # A new thinking parser joins white space to the next chunk. The property below compares such texts.
    offsets = [at for at in line_ends(asked) if not said([next_line(upstream, at)])[1].isspace()]
    assert [*dict.fromkeys(await refusals(asked, offsets))] == outcomes


async def test_an_answer_that_is_too_long_to_keep_ends_in_an_error(monkeypatch):
    monkeypatch.setattr(limits, "TRANSCRIPT_BYTES", 20)
    asked = call("m")
    assert [*dict.fromkeys(await refusals(asked, line_ends(asked)))] == [None, "limit"]


PIECES = ["Hay", " oats", " #", "é", "馬", "🐎", "\n", " ", '"', "\\", "{", "}", "<", "</th", "<tool", "7"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map(lambda pieces: "".join(["So", *pieces, " #"]))
GAPS = st.sampled_from(["", "\n", "\n\n"])
TEMPLATES = st.builds(
    Template, st.booleans(), st.sampled_from(["", "model", "prompt"]), st.sampled_from(["<tool_call>", ""])
)


@settings(max_examples=100)
@given(
    text=TEXTS,
    thought=TEXTS,
    template=TEMPLATES,
    gaps=st.tuples(GAPS, GAPS),
    path=st.sampled_from(["/api/chat", "/api/generate"]),
    tools=st.booleans(),
    longest=st.none() | st.integers(1, 40),
    stop=st.lists(st.sampled_from([" oats7", "馬🐎", "\n\n", '"{']), max_size=2),
    shares=st.lists(st.floats(0, 1), min_size=1, max_size=2),
)
def test_any_answer_is_whole_or_ends_in_an_error(
    text, thought, template, gaps, path, tools, longest, stop, shares
):
    tools = [TOOL] if tools and path == "/api/chat" else []
    if tools or template.opens_thinking == "prompt":  # a model writes what its template has taught it
        gaps = Writer.gaps
    writer = Writer(text, thought, template, "weather", gaps)
    asked = call(writer, path, tools=tools, longest=longest, options={"stop": stop})
    size = len(asked.upstream())
    whole = frames(asyncio.run(asked.stream())[0])
    stream, refusal = asyncio.run(asked.stream(*(int(size * s / (n + 1)) for n, s in enumerate(shares))))
    got = frames(stream)
    if refusal:
        assert tools
        assert all(map(str.startswith, said(whole), said(got)))
    else:
        assert said(got) == said(whole)
        assert [line["done"] for line in got] == [False] * (len(got) - 1) + [True]
        for name in ("done_reason", "prompt_eval_count", "eval_count", "context"):
            assert got[-1].get(name) == whole[-1].get(name)
