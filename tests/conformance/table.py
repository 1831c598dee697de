"""The rows that the case tables are made of."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.conformance.shapes import API_JSON, Seen


@dataclass(frozen=True)
class Request:
    line: str  # "METHOD /path", or a path to POST to
    body: object = None  # bytes go as they are, anything else as JSON
    headers: dict = field(default_factory=dict)

    def send(self, http, url, registry):
        method, _, path = self.line.rpartition(" ")
        body = self.body
        if not isinstance(body, bytes | None):
            body = json.dumps(body).replace("$REGISTRY", registry).encode()
        return http.request(method or "POST", url + path, content=body, headers=self.headers)


@dataclass(frozen=True)
class Differs:
    id: str  # of a row in docs/compatibility.md
    corral: Seen | Callable[[Seen], Seen]  # all of Corral's reply, or how it follows from Ollama's
    says: str | None = None  # a part of its text, if not the case's


@dataclass(frozen=True)
class Case:
    name: str
    request: Request
    status: int  # Ollama's, so that a case cannot pass by failing alike on both sides
    says: str  # a part of Ollama's text, and of Corral's
    differs: Differs | None
    after: tuple[Request, ...]  # sent to both sides first
    settles: bool  # Corral's reply may lag by a probe

    def __str__(self):
        return f"{self.request.line} {self.name}".strip()


def case(name, line, body=None, status=200, says="", *, headers=None, differs=None, after=(), settles=False):
    return Case(name, Request(line, body, headers or {}), status, says, differs, after, settles)


def ollama_error(status):
    return Seen(status, API_JSON, {"error": "string"})


def labelled(content_type):
    return Differs("error-label", lambda ollamas: ollamas._replace(content_type=content_type))


NO_ROUTE = Seen(404, "text/plain", "404 page not found")
