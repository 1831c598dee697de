"""The pool behind the soaked gateway: three canned servers, and the routes and keys that force each ending.

One request that is never answered takes the only slot of the server `occupied`, and another leaves the key
`limited` with hours of debt. So no ending depends on timing. The other two servers are each an Ollama and an
OpenAI-style endpoint, so every API is both translated and passed as bytes.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from typing import NamedTuple

from benchmarks.common import canned, manifests
from benchmarks.common.canned_server import canned_server
from benchmarks.common.replies import Replies
from benchmarks.soak.workload import Ending
from tests.lab.processes import free_port

_SLOTS = {"answering": 1024, "stalling": 1024, "occupied": 1}
_MODELS = {"Ollama": canned.MODEL, "OpenAI": canned.OPENAI_MODEL}
_PROTOCOLS = {"answering": [*_MODELS], "stalling": [*_MODELS], "occupied": ["Ollama"]}


class Recipe(NamedTuple):
    """What a request names to get an ending, and the labels of `corral_requests_total` that then count it."""

    route: str
    key: str
    labels: Mapping[str, str]


RECIPES = {
    Ending.SERVED: Recipe("answered", "user", {"status": "200", "key": "user"}),
    Ending.BAD_KEY: Recipe("answered", "stranger", {"status": "401"}),
    Ending.OVER_LIMIT: Recipe("answered", "limited", {"status": "429"}),
    Ending.QUEUE_FULL: Recipe("full", "user", {"status": "503", "model": "full:latest"}),
    Ending.LEFT_QUEUED: Recipe("queued", "user", {"status": "499", "model": "queued:latest"}),
    Ending.LEFT_STREAM: Recipe("stalled", "leaver", {"status": "499", "key": "leaver"}),
}


def _finish(transport: asyncio.Transport, replies: Replies, stream: bool) -> None:
    if stream:
        transport.write(replies.opening + replies.token)
    transport.write(replies.closing if stream else replies.whole)


def _stall(transport: asyncio.Transport, replies: Replies, stream: bool) -> None:
    if stream:
        transport.write(replies.opening + replies.token)


def _manifests(ports: Mapping[str, int]) -> str:
    def endpoint(server: str, protocol: str) -> object:
        name, url = f"{server}-{protocol.lower()}", f"http://127.0.0.1:{ports[server]}"
        return manifests.endpoint(name, url, {"server": server}, parallel=_SLOTS[server], protocol=protocol)

    def route(name: str, server: str, **spec: object) -> object:
        selector = {"endpointSelector": {"matchLabels": {"server": server}}}
        backends = [{"model": _MODELS[protocol], **selector} for protocol in _PROTOCOLS[server]]
        return manifests.route(name, backends=backends, **spec)

    resources = [
        *(endpoint(server, protocol) for server in ports for protocol in _PROTOCOLS[server]),
        route("answered", "answering"),
        route("stalled", "stalling"),
        route("queued", "occupied"),
        route("full", "occupied", queue={"maxLength": 0}),
        # The limit is never reached, but each request is charged.
        *(manifests.key(name, tokensPerMinute=str(10**9)) for name in ("user", "leaver")),
        manifests.key("limited", tokensPerMinute="1"),
    ]
    return manifests.dump(resources)


@asynccontextmanager
async def canned_pool() -> AsyncIterator[str]:
    """Runs the servers on this loop, and gives the manifests for a gateway in front of them."""
    ports = {name: free_port() for name in _SLOTS}
    with ExitStack() as stack:
        for name, port in ports.items():
            server = await canned_server(port, _finish if name == "answering" else _stall)
            stack.callback(server.close)
        yield _manifests(ports)
