"""What a client can rely on in a reply, without what changes from one run to the next."""

import json
from itertools import groupby
from typing import Any, NamedTuple

API_JSON = "application/json; charset=utf-8"
V1_JSON = "application/json"
NDJSON = "application/x-ndjson"
SSE = "text/event-stream"

# Clients branch on the values of these, so the values must match too.
_KEPT = frozenset(
    "model object type role done done_reason finish_reason stop_reason status capabilities".split()  # noqa: SIM905
)
_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}


class Seen(NamedTuple):
    status: int
    content_type: str | None
    body: Any


def shape(value, key=None):
    """Keys and JSON types. A list becomes the different shapes that it holds."""
    if isinstance(value, dict):
        return {name: shape(item, name) for name, item in value.items()}
    if isinstance(value, list):
        shapes = {json.dumps(shape(item, key), sort_keys=True) for item in value}
        return [json.loads(text) for text in sorted(shapes)]
    return value if key in _KEPT else _TYPES[type(value)]


def observe(response):
    """A stream keeps its order, and a run of like frames counts as one."""
    content_type, text = response.headers.get("content-type"), response.text
    if text and content_type in (API_JSON, V1_JSON):
        body = shape(json.loads(text))
    elif content_type == NDJSON and text.endswith("\n"):
        body = runs(_line(line) for line in text.split("\n")[:-1])
    elif content_type == SSE and text.endswith("\n\n"):
        body = runs(_event(event) for event in text.split("\n\n")[:-1])
    else:
        body = text
    return Seen(response.status_code, content_type, body)


def _line(line):
    fields = json.loads(line)
    if "digest" in fields:
        fields.setdefault("completed", 0)  # left out until a download's first byte
    return shape(fields)


def _event(event):
    fields = dict(line.split(": ", 1) for line in event.split("\n"))
    return fields | {"data": "[DONE]" if fields["data"] == "[DONE]" else shape(json.loads(fields["data"]))}


def runs(frames):
    return [frame for frame, _ in groupby(frames)]
