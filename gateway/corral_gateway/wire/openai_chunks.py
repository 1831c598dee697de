"""The chunks of an OpenAI-style reply, and the reader that relaying and translating share.

A plain reply is one chunk. Fields that only translation needs stay raw until it asks for them, so a relayed
chunk neither pays for them nor fails on them.
"""

import re
from abc import abstractmethod
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Raw

from corral_gateway.wire.body import NULL, encode
from corral_gateway.wire.dialect import Count, EventReply, ParsedRequest, error_text
from corral_gateway.wire.frames import data_line

_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Function(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: Raw = Raw()

    def read_arguments(self) -> str:
        """The text of the arguments, which some servers give as an object."""
        written = bytes(self.arguments)
        return written.decode() if written.startswith(b"{") else _text.decode(written or b"null") or ""


class ToolCallDelta(msgspec.Struct):
    """A tool call, or the next part of one."""

    index: int | None = None
    id: str | None = None
    function: Function | None = None


class Logprob(msgspec.Struct, omit_defaults=True):
    token: str
    logprob: float | None
    bytes: list[int] | None = None
    top_logprobs: list["Logprob"] | None = None


class _Logprobs(msgspec.Struct):
    content: list[Logprob] | None = None


class Timings(msgspec.Struct):
    """The durations that llama.cpp adds to a reply, and its count of cached tokens."""

    prompt_ms: _Milliseconds | None = None
    predicted_ms: _Milliseconds | None = None
    cache_n: Any = None


class TokenCounts(msgspec.Struct):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: Any = None


_text = msgspec.json.Decoder(str | None)
_tool_calls = msgspec.json.Decoder(list[ToolCallDelta] | None)
_logprobs = msgspec.json.Decoder(_Logprobs | None)
_timings = msgspec.json.Decoder(Timings | None)


def _text_in(content: object) -> str:
    """A string, or the texts in a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        return "".join(_text_in(part.get("text")) for part in content)
    raise ValueError("the content is not text")


class Message(msgspec.Struct, frozen=True, gc=False):
    content: Any = None  # some servers send a list of parts
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: Raw = Raw()
    tool_calls: Raw = Raw()

    def read_text(self) -> str:
        return _text_in(self.content) or (self.refusal and _text.decode(self.refusal)) or ""

    def read_thinking(self) -> str:
        thinking = self.reasoning or self.reasoning_content or ""
        if not thinking and isinstance(self.content, list):
            return "".join(_text_in(part.get("thinking")) for part in self.content if isinstance(part, dict))
        return thinking

    def read_tool_calls(self) -> list[ToolCallDelta]:
        return (self.tool_calls and _tool_calls.decode(self.tool_calls)) or []


class Choice(msgspec.Struct, gc=False):
    delta: Message | None = None
    message: Message | None = None
    text: str | None = None
    logprobs: Raw = Raw()
    finish_reason: Raw = Raw()

    def read_message(self) -> Message:
        return self.delta or self.message or Message(self.text)

    def read_logprobs(self) -> list[Logprob]:
        logprobs = _logprobs.decode(self.logprobs or b"null")
        return (logprobs and logprobs.content) or []

    def read_finish_reason(self) -> str | None:
        return _text.decode(self.finish_reason or b"null")

    def output(self) -> str:
        """All that the model wrote in this choice, for counting. It takes fields of any shape."""
        if (message := self.delta or self.message) is None:
            return self.text or ""
        content = message.content or ""
        output = content if isinstance(content, str) else str(content)
        if message.reasoning or message.reasoning_content:
            output = (message.reasoning or message.reasoning_content or "") + output
        if message.tool_calls or message.refusal:
            try:
                output += "" if content else message.read_text()
                for call in message.read_tool_calls():
                    if call.function:
                        output += (call.function.name or "") + call.function.read_arguments()
            except ValueError:
                output += str(message.tool_calls, "utf-8", "replace")
        return output


class Chunk(msgspec.Struct, gc=False):
    model: Any = None
    choices: list[Choice] | None = None
    usage: TokenCounts | None = None
    timings: Raw = Raw()
    error: Any = None
    # Older vLLM puts an error's fields at the top.
    object: Any = None
    message: Any = None

    def only_text(self) -> str:
        """The next words of the answer, if the chunk says nothing else. Nearly all chunks are such."""
        if self.usage or self.timings or self.error is not None or self.object == "error" or self.model == "":
            return ""
        if not self.choices or len(self.choices) > 1 or (delta := (choice := self.choices[0]).delta) is None:
            return ""
        if delta.reasoning or delta.reasoning_content or delta.tool_calls or delta.refusal:
            return ""
        has_more = (choice.finish_reason or NULL) != NULL or (choice.logprobs or NULL) != NULL
        return "" if has_more or type(delta.content) is not str else delta.content

    def read_timings(self) -> Timings | None:
        return _timings.decode(self.timings) if self.timings else None

    def read_cached_tokens(self) -> object:
        """The count of cached tokens, as the server gives it. Older llama.cpp has it only in `timings`."""
        details = self.usage and self.usage.prompt_tokens_details
        if isinstance(details, dict) and "cached_tokens" in details:
            return details["cached_tokens"]
        try:
            timings = self.read_timings()
        except ValueError:
            return None
        return timings and timings.cache_n


_chunk = msgspec.json.Decoder(Chunk)
_NO_CALLS = (NULL, Raw(b"[]"))
_CONTENT = re.compile(rb'"content": ?("[^"\\]*+(?:\\.[^"\\]*+)*+")')
_NEWLINE = ord("\n")
_PATTERN_TRIES = 3  # in a row with no match, as some servers change another field in every chunk


class _TextPattern:
    """The bytes before and after the text in a stream's frames. If they match, only the text is parsed."""

    __slots__ = ("_head", "_size", "_tail", "_tries")

    def __init__(self) -> None:
        self._head = self._tail = b""
        self._size = -1  # of the two together; no frame matches until they are learned
        self._tries = _PATTERN_TRIES

    def learn(self, line: bytes, text: str) -> None:
        """Takes a `data: ` line whose chunk has only this text."""
        if not self._tries:
            return
        self._tries -= 1
        if found := _CONTENT.search(line):
            head, tail, other = line[: found.start(1)], line[found.end(1) :], text + "."
            # Another text in that place shows whether it is the delta's content, or only looks like it.
            with suppress(ValueError):
                if _chunk.decode(head.removeprefix(b"data: ") + encode(other) + tail).only_text() == other:
                    self._head, self._tail, self._size = head, tail, len(head) + len(tail)

    def text_in(self, frame: bytes) -> str | None:
        """The frame's text, if the rest of it is the pattern."""
        written = frame.removeprefix(self._head).removesuffix(self._tail)
        if len(frame) - len(written) != self._size or _NEWLINE in written:
            return None
        self._tries = _PATTERN_TRIES
        try:
            return _text.decode(written)
        except ValueError:
            return None


class ChunkReader(EventReply):
    """Parses and counts each chunk of a reply. A subclass writes what the client gets for it."""

    first_chunk = b""  # whose id the whole stream has
    has_choice_ended = False  # the client has had all of the answer, but perhaps not its counts

    def __init__(self, request: ParsedRequest, sent_model: str | None) -> None:
        super().__init__(request, sent_model)
        self._pattern = _TextPattern()

    def read_frame(self, frame: bytes) -> bytes:
        text = self._pattern.text_in(frame)
        return self._read_text(text, frame) if text else EventReply.read_frame(self, frame)

    def _read_text(self, text: str, line: bytes) -> bytes:
        self.usage.count_output(text)
        out = self.write_text(text, line)
        self.transcript.add_text(text)
        return out

    def read_event(self, frame: bytes, data: bytes) -> bytes:
        if data == b"[DONE]":
            ending = self.write_end()
            self.finished = self.failure is None
            return ending
        chunk = _chunk.decode(data)
        if self.first_chunk and (text := chunk.only_text()):
            line = data_line(data)
            self._pattern.learn(line, text)
            return self._read_text(text, line)
        self._count(chunk)
        out = self.write_chunk(chunk, data)
        if self.failure is None:
            self.first_chunk = self.first_chunk or data
            for choice in chunk.choices or ():
                self._transcribe(choice)
        return out

    def read_plain(self, body: bytes) -> bytes:
        chunk = _chunk.decode(body)
        self._count(chunk)
        return self.write_plain(chunk, body)

    def _count(self, chunk: Chunk) -> None:
        if chunk.error is not None or chunk.object == "error":
            self.failure = error_text(chunk.error or chunk.message)
        for choice in chunk.choices or ():
            self.usage.count_output(choice.output())
            # Here, as a reader may keep a part of a call from a chunk that then fails.
            if (delta := choice.delta) and delta.tool_calls and delta.tool_calls not in _NO_CALLS:
                self.transcript.add_tool_call()
        if chunk.usage is not None:
            self.usage.report(chunk.usage.prompt_tokens, chunk.usage.completion_tokens)
            self.usage.report_cached(chunk.read_cached_tokens())

    def _transcribe(self, choice: Choice) -> None:
        transcript, text = self.transcript, choice.text
        if (delta := choice.delta) is not None:
            text = delta.content
            if thinking := delta.reasoning or delta.reasoning_content:
                transcript.add_thinking(thinking)
        if isinstance(text, str):
            transcript.add_text(text)
        elif text:
            transcript.rule_out("unsupported", "its content was not plain text")
        if choice.finish_reason and choice.finish_reason != NULL:
            self.has_choice_ended = True

    @abstractmethod
    def write_text(self, text: str, line: bytes) -> bytes:
        """The client's frames for a chunk that has only this text, and whose event is this one line."""

    @abstractmethod
    def write_chunk(self, chunk: Chunk, data: bytes) -> bytes:
        """The client's frames for any other chunk of a stream, whose JSON is `data`."""

    @abstractmethod
    def write_end(self) -> bytes:
        """The client's frames for the stream's end marker."""

    @abstractmethod
    def write_plain(self, chunk: Chunk, body: bytes) -> bytes:
        """The client's body for a reply that was not streamed."""
