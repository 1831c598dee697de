"""Our own calls to a server: loading, unloading, and the minimal requests of checks."""

import contextlib
from collections.abc import Mapping

from corral_gateway.errors import GatewayError
from corral_gateway.inference.plans import TargetCandidate, candidate_of
from corral_gateway.inventory.catalog import Target
from corral_gateway.scheduling.ticket import Lease
from corral_gateway.upstream.client import Upstream
from corral_gateway.wire import ollama, operations
from corral_gateway.wire.body import Fields, encode
from corral_gateway.wire.dialect import Destination, Operation
from corral_pool.snapshot import DEFAULT_THINK_LEVEL


def load_request(
    candidate: TargetCandidate, num_ctx: int | None, keep_alive: float | None
) -> tuple[Operation, bytes]:
    """A request that loads the model with the options that its requests run with, so that they find it."""
    model = candidate.target.model
    fields = {"model": model.name, "options": candidate.options_to_send(num_ctx), "keep_alive": keep_alive}
    if "embedding" in model.capabilities:
        return ollama.EMBED, encode(fields)
    return ollama.GENERATE, encode(fields | {"shift": False} if candidate.reaches_api else fields)


class ModelControl:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    async def load(
        self,
        candidate: TargetCandidate,
        num_ctx: int | None,
        keep_alive: float | None = None,
        asked_model: str = "",
    ) -> None:
        """`asked_model` is the client's name for the model, if a client may see the error."""
        operation, body = load_request(candidate, num_ctx, keep_alive)
        target = candidate.target
        await self._upstream.call(target.server, operation.path, body, {}, (target.model.name, asked_model))

    async def ask(
        self, target: Target, operation: Operation, fields: Fields, headers: Mapping[str, str]
    ) -> None:
        """Runs a plain request on a server of any protocol, and discards the answer. Raises if it fails."""
        server, model = target.server, target.model.name
        request = operation.read(encode(fields | {"model": model}), b"")
        to = Destination(model, server.endpoint.protocol, {}, None, DEFAULT_THINK_LEVEL)
        if not isinstance(outbound := operations.outbound(operation, request, to), bytes):
            outbound.reply.plain(await self._upstream.call(server, outbound.path, outbound.body, headers))

    async def make_room(self, lease: Lease) -> None:
        """Unloads the model that the scheduler chose. Ollama would choose by the names of the weights."""
        if lease.unload is None:
            return
        server = candidate_of(lease).target.server
        weights = lease.unload.model.weights
        if name := next((model.name for model in server.models.values() if model.weights == weights), None):
            with contextlib.suppress(GatewayError):  # the request itself will show what is wrong
                await self._upstream.call(
                    server, "/api/generate", encode({"model": name, "keep_alive": 0}), {}
                )
