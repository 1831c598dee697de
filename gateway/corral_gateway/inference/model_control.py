"""Our own calls to an Ollama: loading and unloading."""

import contextlib
from collections.abc import Mapping

from corral_gateway import limits
from corral_gateway.errors import GatewayError
from corral_gateway.inference.plans import TargetCandidate, candidate_of
from corral_gateway.inventory.servers import LiveServer
from corral_gateway.scheduling.ticket import Lease
from corral_gateway.upstream.client import Upstream
from corral_gateway.wire import ollama
from corral_gateway.wire.body import encode
from corral_gateway.wire.dialect import Operation


def load_request(candidate: TargetCandidate, keep_alive: float | None = None) -> tuple[Operation, bytes]:
    """A request that loads the model with the options that its requests run with, so that they find it."""
    model = candidate.target.model
    options = {
        name: bool(value) if name == "use_mmap" else int(value) for name, value in candidate.load_options
    }
    body = encode({"model": model.name, "options": options, "keep_alive": keep_alive})
    return ollama.EMBED if "embedding" in model.capabilities else ollama.GENERATE, body


class ModelControl:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    async def load(self, candidate: TargetCandidate, keep_alive: float | None = None) -> None:
        operation, body = load_request(candidate, keep_alive)
        await self._call(candidate.target.server, operation.path, body, {})

    async def make_room(self, lease: Lease) -> None:
        """Unloads the model that the scheduler chose. Ollama would choose by the names of the weights."""
        if lease.unload is None:
            return
        server = candidate_of(lease).target.server
        weights = lease.unload.model.weights
        if name := next((model.name for model in server.models.values() if model.weights == weights), None):
            with contextlib.suppress(GatewayError):  # the request itself will show what is wrong
                await self._call(server, "/api/generate", encode({"model": name, "keep_alive": 0}), {})

    async def _call(
        self, server: LiveServer, path: str, body: bytes, upstream_headers: Mapping[str, str]
    ) -> None:
        response = await self._upstream.post(server, path, body, upstream_headers)
        try:
            if response.status != 200:
                raise await response.error()
            await response.read_all(limits.MIB)
        finally:
            response.close()
