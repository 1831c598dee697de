"""What the reference says of one route."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from corral_gateway.reference.json_schema import Schema, boolean, record, text

JSON = "application/json"
FORM = "multipart/form-data"
FILE = "application/octet-stream"
LINES = "application/x-ndjson"
EVENTS = "text/event-stream"

EXAMPLE_MODEL = "llama3.2"
EXAMPLE_EMBEDDER = "all-minilm"
QUESTION = "Why is the sky blue?"
MESSAGES = [{"role": "user", "content": QUESTION}]

MODEL = text("A model of the pool, or the name of a route.", minLength=1)
STREAM = boolean("Send the answer piece by piece.", default=False)
STREAM_BY_DEFAULT = STREAM | {"default": True}
RECORDING = {"model": MODEL, "file": text("The recording.", format="binary")}
RELAYED_EVENT = record({"data": text("As the server sent it.")})

NO_CONFIG = {503: "The gateway has no config yet."}
NO_MODEL = {404: "The pool has no such model, or the key may not use it."}
MODEL_ERRORS = NO_MODEL | {
    429: "The key is past a rate limit, or the server is limiting its callers. See `Retry-After`.",
    500: "A server failed with this status, and no other could answer. The message is the server's.",
    501: "No server that has the model can serve this route with it.",
    502: "The servers that were tried broke off or sent a malformed reply.",
    503: "The model's servers are down, or its queue is full. See `Retry-After`.",
    504: "A server took too long.",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    schema: Schema
    example: str = ""  # as it is typed in a shell; only for those in the path


@dataclass(frozen=True)
class Entry:
    method: str
    path: str
    summary: str
    description: str = ""
    parameters: tuple[Parameter, ...] = ()
    body: Schema | None = None
    body_type: str = JSON
    example: Mapping[str, Any] | None = None
    next_turn: Mapping[str, Any] | None = None  # continues the chat that the example began
    status: int | None = 200  # None for a route that only refuses
    other_successes: Mapping[int, str] = field(default_factory=dict)  # with no body
    # The replies by media type. For a stream, the schema is that of one line or event.
    replies: Mapping[str, Schema] = field(default_factory=dict)
    errors: Mapping[int, str] = field(default_factory=dict)
    error_schemas: Mapping[int, Schema] = field(default_factory=dict)  # where not the dialect's
    also_head: bool = False
