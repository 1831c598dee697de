"""The pool behind the soaked gateway: three canned servers, and the routes and keys that force each ending.

One request that is never answered takes the only slot of the server `occupied`, and the only place of the key
`limited`. So no ending depends on timing.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple, cast

import httptools

from benchmarks.common import canned
from benchmarks.soak.dialects import DIALECTS
from benchmarks.soak.workload import Ending
from tests.lab.processes import free_port

_SLOTS = {"answering": 1024, "stalling": 1024, "occupied": 1}
_BY_PATH = {dialect.path.encode(): dialect for dialect in DIALECTS}


class Recipe(NamedTuple):
    """What a request names to get an ending, and the labels of `corral_requests_total` that then count it."""

    route: str
    key: str
    labels: Mapping[str, str]


RECIPES = {
    Ending.SERVED: Recipe("answered", "user", {"status": "200", "ollama_endpoint": "answering"}),
    Ending.BAD_KEY: Recipe("answered", "stranger", {"status": "401"}),
    Ending.OVER_LIMIT: Recipe("answered", "limited", {"status": "429"}),
    Ending.QUEUE_FULL: Recipe("full", "user", {"status": "503", "model": "full:latest"}),
    Ending.LEFT_QUEUED: Recipe("queued", "user", {"status": "499", "model": "queued:latest"}),
    Ending.LEFT_STREAM: Recipe("stalled", "user", {"status": "499", "ollama_endpoint": "stalling"}),
}


def secret_of(key: str) -> str:
    return f"{key}-0123456789abcdef"


class _Server(asyncio.Protocol):
    """One connection to a server. Only `answering` ends its replies: the others stop after a first token."""

    def __init__(self, name: str) -> None:
        self._finishes = name == "answering"
        self._parser = httptools.HttpRequestParser(self)
        self._path, self._body = b"", bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if not (dialect := _BY_PATH.get(self._path)):
            self._transport.write(canned.probe_reply(self._path))
        elif canned.ASKS_FOR_STREAM.search(self._body):
            self._transport.write(
                canned.stream_head(dialect.stream_type) + canned.http_chunk(dialect.opening)
            )
            if self._finishes:
                self._transport.write(canned.http_chunk(dialect.closing) + canned.LAST_CHUNK)
        elif self._finishes:
            self._transport.write(canned.whole_reply(dialect.whole))
        self._path, self._body = b"", bytearray()


def _manifests(ports: Mapping[str, int]) -> str:
    def resource(kind: str, name: str, labels: Mapping[str, str], **spec: object) -> object:
        metadata = {"name": name, "labels": labels}
        return {"apiVersion": "corral.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}

    def endpoint(name: str) -> object:
        url = f"http://127.0.0.1:{ports[name]}"
        return resource("OllamaEndpoint", name, {"server": name}, url=url, parallel=_SLOTS[name])

    def route(name: str, server: str, **spec: object) -> object:
        backend = {"model": canned.MODEL, "endpointSelector": {"matchLabels": {"server": server}}}
        return resource("ModelRoute", name, {}, backends=[backend], **spec)

    def key(name: str, **limits: str) -> object:
        metadata = {"name": name, "labels": {"corral.dev/secret": "api-key"}}
        entries = {"key": secret_of(name), **limits}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": entries}

    resources = [
        *map(endpoint, ports),
        route("answered", "answering"),
        route("stalled", "stalling"),
        route("queued", "occupied"),
        route("full", "occupied", queue={"maxLength": 0}),
        key("user", tokensPerMinute=str(10**9)),  # never reached, but each request is charged
        key("limited", maxConcurrent="1"),
    ]
    return "\n---\n".join(map(json.dumps, resources))


@asynccontextmanager
async def canned_pool() -> AsyncIterator[str]:
    """Runs the servers on this loop, and gives the manifests for a gateway in front of them."""
    loop, ports = asyncio.get_running_loop(), {name: free_port() for name in _SLOTS}
    with ExitStack() as stack:
        for name, port in ports.items():
            server = await loop.create_server(partial(_Server, name), "127.0.0.1", port, backlog=2048)
            stack.callback(server.close)
        yield _manifests(ports)
