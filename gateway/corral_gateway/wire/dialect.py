"""What each dialect module provides: its errors, its operations, and a reader for their replies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar

import msgspec
from msgspec import Raw

from corral_gateway.client import Client, Header
from corral_gateway.errors import Refusal, ServerFault
from corral_gateway.wire.body import Fields, encode, get, read_fields
from corral_gateway.wire.frames import Frames
from corral_gateway.wire.usage import Usage

# A count that a counter can take.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

_MODEL_FIELD = re.compile(rb'"model": ?"[^"\\]*(?:\\.[^"\\]*)*"')
_EMPTY = (Raw(b"null"), Raw(b'""'), Raw(b"[]"))
_object = msgspec.json.Decoder(dict[str, Raw])


@dataclass(frozen=True)
class Dialect:
    json_type: bytes
    stream_type: bytes
    error_body: Callable[[Refusal], bytes]
    error_frame: Callable[[Refusal], bytes]  # ends a stream so that the official SDK raises

    async def refuse(self, client: Client, refusal: Refusal, headers: Iterable[Header] = ()) -> None:
        if client.started:
            await client.write(self.error_frame(refusal), last=True)
            return
        if refusal.retry_after is not None:
            headers = [*headers, (b"retry-after", b"%d" % refusal.retry_after)]
        if refusal.status == 401:
            headers = [*headers, (b"www-authenticate", b"Bearer")]
        await client.reply(refusal.status, self.json_type, self.error_body(refusal), headers)


@dataclass(slots=True)
class Ask:
    """What a client asked for."""

    fields: Fields
    model: str  # as the client spelled it
    stream: bool
    prompt: bytes  # the JSON of all that the model will read, in the order it will read it


class Reply(ABC):
    """Reads one reply of a server, counts it, and gives the bytes for the client."""

    frame_end: ClassVar[bytes] = b"\n\n"

    def __init__(self, ask: Ask, sent_model: str | None) -> None:
        """`sent_model` is the name that the server will echo, if we know it."""
        self.usage = Usage()
        self.finished = False  # the dialect's end marker came
        self.failure: str | None = None  # the server's own error, inside its stream
        self._frames = Frames(self.frame_end)
        self._model = ask.model
        self._echo = None if sent_model == ask.model else b'"model":' + encode(ask.model)

    def feed(self, data: bytes) -> bytes:
        """The next part of a stream, in whole frames. Nothing passes after its end or a failure."""
        out = []
        for frame in self._frames.feed(data):
            if self.finished or self.failure is not None:
                break
            try:
                out.append(self.read_frame(frame))
            except (ValueError, RecursionError):
                self.failure = "it sent a malformed stream"
        return b"".join(out)

    def plain(self, body: bytes) -> bytes:
        try:
            out = self.read_plain(body)
        except (ValueError, RecursionError):
            self.failure = "it sent a malformed reply"
        if self.failure is not None:
            raise ServerFault(502, self.failure)
        self.finished = True
        return out

    @abstractmethod
    def read_frame(self, frame: bytes) -> bytes:
        """The frame for the client, with its end; empty to drop it."""

    @abstractmethod
    def read_plain(self, body: bytes) -> bytes: ...

    def echo_in_frame(self, frame: bytes) -> bytes:
        """For frames whose first `model` key is their own, which is quicker than parsing them."""
        if self._echo is None or (found := _MODEL_FIELD.search(frame)) is None:
            return frame
        return frame[: found.start()] + self._echo + frame[found.end() :]

    def echo_in_object(self, body: bytes | Raw) -> bytes:
        if self._echo is None:
            return bytes(body)
        fields: Fields = _object.decode(body)
        return encode(fields | {"model": self._model}) if "model" in fields else bytes(body)


@dataclass(slots=True)
class Outbound:
    """One attempt's request to a server, and the reader for its reply."""

    path: str
    body: bytes
    reply: Reply


@dataclass(frozen=True, kw_only=True)
class Operation:
    """One route that runs a model."""

    path: str
    dialect: Dialect
    reply: Callable[[Ask, str | None], Reply]
    prompt_fields: tuple[str, ...]
    embeds: bool = False
    streams_by_default: bool = False
    no_model_status: int = 400  # Ollama's own differs by route

    def read(self, body: bytes) -> Ask:
        fields = read_fields(body)
        model = get(fields, "model", str)
        if not model:
            raise Refusal(self.no_model_status, "model is required")
        stream = False if self.embeds else get(fields, "stream", bool)
        parts = [fields[name] for name in self.prompt_fields if name in fields]
        prompt = b"".join([part for part in parts if part not in _EMPTY])
        return Ask(fields, model, self.streams_by_default if stream is None else stream, prompt)

    def outbound(self, ask: Ask, model: str) -> Outbound:
        # The client's spelling saves renaming the reply, where it cannot mean another model.
        if model == ask.model + ":latest":
            model = ask.model
        return Outbound(
            self.path, encode(self.upstream_fields(ask) | {"model": model}), self.reply(ask, model)
        )

    def unloads(self, ask: Ask) -> bool:
        return False

    def upstream_fields(self, ask: Ask) -> Fields:
        return ask.fields


def error_text(error: object) -> str:
    """The message of an `error` field, in any dialect."""
    if isinstance(error, dict):
        error = error.get("message")
    return error if isinstance(error, str) and error else "it reported an error"
