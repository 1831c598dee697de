"""What each dialect module provides: its errors, its operations, and a reader for their replies."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import msgspec
from msgspec import Raw

from corral_gateway.errors import GatewayError, UpstreamError
from corral_gateway.wire.body import Fields, decode_object, encode, get, number, read_fields
from corral_gateway.wire.frames import (
    FrameSplitter,
    event_comment,
    event_data,
    event_field,
    event_name,
    named_event,
)
from corral_gateway.wire.slices import SLICE_BYTES, concatenated, encode_pieces
from corral_gateway.wire.tidying import tidied
from corral_gateway.wire.transcript import Transcript
from corral_gateway.wire.usage import Usage, estimate_tokens, longest_input, with_digits
from corral_pool.snapshot import Options, Protocol

# A token count, within the range that a metric can hold.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

# The client's options that decide how a model is loaded, and the most tokens that it wants.
Requirements = tuple[tuple[tuple[str, float], ...], float]

# Sampling options that OpenAI lacks, but that llama.cpp and vLLM mostly take under Ollama's names.
EXTRA_SAMPLING = ("top_k", "min_p", "typical_p", "repeat_penalty", "repeat_last_n")

_SHORT_PROMPT_BYTES = 256  # any context holds a shorter one, whatever its tokens are
_OBJECT_WEIGHT = 16  # bytes
_OTHER_LIMIT_FIELDS = ("max_completion_tokens", "n_predict")  # some servers prefer these to max_tokens
_MODEL_FIELD = re.compile(rb'"model": ?"[^"\\]*(?:\\.[^"\\]*)*"')
_NEWLINE = ord("\n")  # which `in` finds faster than it finds bytes
_EMPTY = (Raw(b"null"), Raw(b'""'), Raw(b"[]"))


@dataclass(frozen=True)
class Dialect:
    """One API's content types, and the shape of its errors."""

    json_type: bytes
    stream_type: bytes
    error_body: Callable[[GatewayError], bytes]
    error_frame: Callable[[GatewayError], bytes]  # ends a stream so that the official SDK raises

    def error_reply(self, error: GatewayError, request_id: bytes) -> bytes:
        """The body of a reply that is an error from its start."""
        return self.error_body(error)


@dataclass(slots=True)
class ParsedRequest:
    """What a client asked for."""

    fields: Fields
    model: str  # as the client spelled it
    stream: bool
    prompt: bytes  # the JSON of all that the model will read, in the order it will read it
    size: int = field(init=False)  # about that of its body
    # Estimates: of the prompt, and of the most that one context may have to hold of it.
    tokens: int = field(init=False)
    context_tokens: int = field(init=False)
    opening: bytes | None = field(init=False)  # what tells its conversation from others, once it is read

    def __post_init__(self) -> None:
        self.size, self.opening = len(self.prompt), None
        self.tokens = self.context_tokens = estimate_tokens(self.prompt)

    @property
    def weight(self) -> int:
        """Its size, with more for each object: many tiny messages take far longer to translate than text."""
        return self.size + _OBJECT_WEIGHT * self.prompt.count(b"{", 0, SLICE_BYTES)


@dataclass(frozen=True, slots=True)
class Cut:
    """How to cut a prompt that no context holds."""

    by_server: bool  # Ollama may cut and shift as it likes, which from 0.30 would take a reload
    share: float  # of the prompt that is to stay, if we must make the room for an answer ourselves


@dataclass(slots=True)
class Destination:
    """What one attempt's server and route ask of a request."""

    model: str  # as the server spells it
    protocol: Protocol
    options: Options  # fixed by the route, so they win over the client's
    keep_alive: float | None
    think_level: str
    lacks_route: bool = False  # an OpenAI-style server that does not serve the client's route
    capabilities: Collection[str] = ()  # the model's, as far as its server tells
    cut: Cut | None = None

    def name_on_ollama(self, request: ParsedRequest) -> str:
        """The client's spelling where it cannot mean another model, which saves renaming the reply."""
        return request.model if self.model == request.model + ":latest" else self.model


class Reply(ABC):
    """Reads one reply of a server, counts it, and gives the bytes for the client."""

    frame_end: ClassVar[bytes] = b"\n\n"  # what ends a frame in the server's stream
    plain_type: bytes | None = None  # the content type of a plain reply, if it is not the dialect's JSON
    raw_type: bytes | None = None  # the content type of a stream that is plain bytes, and has no frames
    context: int | None = None  # if set, a last frame which says that the answer has filled it is held back
    held: bytes | None = None

    def __init__(self, request: ParsedRequest, sent_model: str | None) -> None:
        """`sent_model` is the name that the server will echo, if we know it."""
        self.usage = Usage()
        self.transcript = Transcript()
        self.finished = False  # the dialect's end marker came
        self.failure: str | None = None  # the server's own error, inside its stream
        self.keep_alive_size = 0  # how many bytes of the latest `feed` only keep the connection alive
        self._splitter = FrameSplitter(self.frame_end)
        self.model = request.model
        self._frame_head = self._renamed_head = b""  # the latest, up to the end of its `model`
        self._client_model_field = (
            None if sent_model == request.model else b'"model":' + encode(request.model)
        )

    def begin(self, content_type: bytes, context: int | None = None) -> None:
        """Learns a stream's content type, and the context that it may fill, before its first part."""
        self.context = context

    def feed(self, data: bytes) -> bytes:
        """The next part of a stream, in whole frames. Nothing passes after its end or a failure."""
        out, self.keep_alive_size = [], 0
        for frame in self._splitter.feed(data):
            if self.finished or self.failure is not None:
                break
            try:
                out.append(self.read_frame(frame))
            except (ValueError, RecursionError):
                self.failure = "it sent a malformed stream"
        return b"".join(out)

    def end(self) -> bytes:
        """What is left of a stream whose HTTP message has ended in good order."""
        return self.feed(self.frame_end)

    def release(self, frame: bytes) -> bytes:
        """The client's frames for a frame that was held back."""
        self.held = self.context = self.failure = None
        return self.read_frame(frame)

    def plain(self, body: bytes) -> bytes:
        """Reads a whole reply that was not streamed, and gives the client's body. Raises if it failed."""
        try:
            out = self.read_plain(body)
        except (ValueError, RecursionError):
            self.failure = "it sent a malformed reply"
        if self.failure is not None:
            raise self.error()
        self.finished = True
        return out

    def error(self) -> GatewayError:
        """What its `failure` means for the attempt."""
        return UpstreamError(502, self.failure or "")

    @abstractmethod
    def read_frame(self, frame: bytes) -> bytes:
        """The frame for the client, with its end; empty to drop it."""

    @abstractmethod
    def read_plain(self, body: bytes) -> bytes: ...

    def rename_in_frame(self, frame: bytes) -> bytes:
        """Puts the client's name for the model into a frame, unparsed: its first `model` must be its own."""
        if self._client_model_field is None:
            return frame
        rest = frame.removeprefix(self._frame_head)
        if len(rest) == len(frame):
            if (found := _MODEL_FIELD.search(frame)) is None:
                return frame
            self._frame_head, rest = frame[: found.end()], frame[found.end() :]
            self._renamed_head = frame[: found.start()] + self._client_model_field
        return self._renamed_head + rest

    def rename_in_event(self, frame: bytes, holder: str) -> bytes:
        """Puts the client's name for the model into an event's object `holder`, and ends the event."""
        if self._client_model_field is not None:
            event = decode_object(event_data(frame))
            if bytes(event[holder]).startswith(b"{"):
                event[holder] = Raw(self.rename_in_object(event[holder]))
                return named_event(event_name(frame), encode(event))
        return frame + b"\n\n"

    def rename_in_object(self, body: bytes | Raw) -> bytes:
        """Puts the client's name for the model into a JSON object."""
        if self._client_model_field is None:
            return bytes(body)
        fields: Fields = decode_object(body)
        name = Raw(encode(self.model))
        return bytes(body) if fields.get("model", name) == name else encode(fields | {"model": name})


class EventReply(Reply):
    """A reply whose stream is server-sent events. It handles comments, and errors that are not data."""

    def read_frame(self, frame: bytes) -> bytes:
        if frame.startswith(b"data: ") and _NEWLINE not in frame:
            return self.read_event(frame, data) if (data := frame[6:]) else b""
        data = event_data(frame)
        if b"error" in frame:
            error = data if event_name(frame) == b"error" else event_field(frame, b"error:")
            if error is not None:
                self.failure = _event_error_text(error)
                return b""
        if data:
            return self.read_event(frame, data)
        out = (comment := event_comment(frame)) and self.write_comment(comment)
        self.keep_alive_size += len(out)
        return out

    @abstractmethod
    def read_event(self, frame: bytes, data: bytes) -> bytes:
        """The client's frames for an event that has data."""

    def write_comment(self, comment: bytes) -> bytes:
        return comment


def _event_error_text(error: bytes) -> str:
    try:
        content = msgspec.json.decode(error)
    except ValueError:
        return error_text(error.decode(errors="replace"))
    return error_text((content.get("error") or content) if isinstance(content, dict) else content)


@dataclass(slots=True)
class Outbound:
    """One attempt's request to a server, and the reader for its reply."""

    path: str
    pieces: Sequence[bytes | memoryview]  # of the body
    reply: Reply
    content_type: str = "application/json"

    @property
    def body(self) -> bytes:
        return concatenated(self.pieces)


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One route that runs a model."""

    path: str
    dialect: Dialect
    reply: Callable[[ParsedRequest, str | None], Reply]
    prompt_fields: tuple[str, ...]
    # Where the body carries a route's options: Ollama's name, then the field's.
    option_fields: Mapping[str, str] = field(default_factory=dict)
    embeds: bool = False
    reaches_api: bool = True  # on Ollama it runs through /api, the only routes that take load options
    needs: str | None = None  # a capability without which Ollama would answer all the same
    streams_by_default: bool = False
    no_model_status: int = 400  # Ollama's own differs by route

    def read(self, body: bytes, content_type: bytes) -> ParsedRequest:
        fields = self.read_fields(body)
        model = get(fields, "model", str)
        if not model:
            raise GatewayError(self.no_model_status, "model is required")
        stream = False if self.embeds else get(fields, "stream", bool)
        request = self.request_of(fields, model, self.streams_by_default if stream is None else stream)
        request.size = len(body)
        return request

    def request_of(self, fields: Fields, model: str, stream: bool) -> ParsedRequest:
        request = ParsedRequest(fields, model, stream, self._prompt(fields))
        if len(request.prompt) >= _SHORT_PROMPT_BYTES:
            request.context_tokens = self.context_tokens(request)
        return request

    def context_tokens(self, request: ParsedRequest) -> int:
        return longest_input(request.prompt) if self.embeds else with_digits(request.prompt, request.tokens)

    def read_fields(self, body: bytes) -> Fields:
        return read_fields(body)

    def _prompt(self, fields: Fields) -> bytes:
        parts: list[bytes | Raw] = []
        for name in self.prompt_fields:
            if (part := fields.get(name)) is not None and part not in _EMPTY:
                # Only their key tells images from text.
                parts += (b'"images":', part) if name == "images" else (part,)
        return concatenated(parts)

    def outbound(self, request: ParsedRequest, to: Destination) -> Outbound:
        """The request for a server that speaks this dialect."""
        if to.protocol == "OpenAI":
            model, echoed = to.model, None
        else:
            model = echoed = to.name_on_ollama(request)
        fields = self.upstream_fields(request, to) | {"model": model}
        return Outbound(self.path, encode_pieces(fields, request.size), self.reply(request, echoed))

    def upstream_fields(self, request: ParsedRequest, to: Destination) -> Fields:
        fields = tidied(request.fields)
        return with_options(fields, self.option_fields, to) if to.options else fields

    def requirements(self, request: ParsedRequest) -> Requirements:
        """The request's load options, and the most tokens that it may write."""
        longest = max_output(request.fields.get(self.option_fields.get("num_predict", "")))
        for name in _OTHER_LIMIT_FIELDS:
            if name in request.fields:
                longest = max(longest, max_output(request.fields[name]))
        return (), longest

    def unloads(self, request: ParsedRequest) -> bool:
        """Whether the request only asks to unload the model."""
        return False


def with_options(fields: Fields, option_fields: Mapping[str, str], to: Destination) -> Fields:
    """The fields, with a route's options written over the client's."""
    names = dict(option_fields)
    if "temperature" in names:
        names |= {name: name for name in EXTRA_SAMPLING}
    fields = fields | {names[name]: value for name, value in to.options.items() if name in names}
    if isinstance(longest := to.options.get("num_predict"), int) and "num_predict" in names:
        for other in _OTHER_LIMIT_FIELDS:
            fields.pop(other, None)
        if longest < 0 and names["num_predict"] in fields:
            fields[names["num_predict"]] = None
    return fields


def max_output(limit: Raw | None) -> float:
    """The most tokens that a client's limit field allows; infinite if it sets none."""
    tokens = number(limit)
    return tokens if tokens and tokens >= 1 else math.inf  # Ollama cuts 0.5 to 0, which is no limit


def error_text(error: object) -> str:
    """The message of an `error` field, in any dialect."""
    if isinstance(error, dict):
        error = error.get("message")
    return error if isinstance(error, str) and error else "it reported an error"
