"""Telling Ollama how long to keep a loaded model. These calls take no slot, and nobody waits for them."""

import asyncio
import contextlib

from corral_gateway.errors import GatewayError
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.plans import TargetCandidate, candidate_of
from corral_gateway.scheduling.fleet import Runner, ServerModel
from corral_gateway.scheduling.ticket import Lease
from corral_pool import probe

# A warm model's time is renewed, so that it expires by itself once the model is no longer declared warm.
WARM_SECONDS = 600.0
# In place of a `keep_alive` of 0 while others use the model: Ollama cannot see those that wait in our queue.
LINGER_SECONDS = 5.0
_RENEW_BELOW = 120.0


class KeepAlive:
    def __init__(self, model_control: ModelControl) -> None:
        self._model_control = model_control
        self._calls: dict[ServerModel, asyncio.Task[None]] = {}

    def renew_warm(self, candidate: TargetCandidate, now: float) -> None:
        """Keeps a loaded warm model from expiring."""
        runner = _runner(candidate)
        if runner and not runner.busy and runner.expires < now + _RENEW_BELOW:
            runner.expires = now + WARM_SECONDS
            self._send(candidate, runner, WARM_SECONDS)

    def after_request(self, lease: Lease, seconds: float) -> None:
        """Sets the time of the model that has just answered, unless another is about to take its place."""
        candidate = candidate_of(lease)
        server_model, runner = candidate.server_model, _runner(candidate)
        if not candidate.target.server.is_ollama or server_model.warm or runner is None or runner.claim:
            return
        # A runner keeps the value, so once is enough while more requests follow.
        if lease.cold or not server_model.model.waiting:
            self._send(candidate, runner, seconds)

    async def aclose(self) -> None:
        """Lets the calls that are out arrive, which takes at most a probe's time."""
        await asyncio.gather(*self._calls.values())

    def _send(self, candidate: TargetCandidate, runner: Runner, seconds: float) -> None:
        if candidate.server_model not in self._calls:
            call = self._call(candidate, candidate.num_ctx_on(runner), seconds)
            self._calls[candidate.server_model] = asyncio.create_task(call)

    async def _call(self, candidate: TargetCandidate, num_ctx: int | None, seconds: float) -> None:
        try:
            with contextlib.suppress(GatewayError, TimeoutError):
                async with asyncio.timeout(probe.TIMEOUT):
                    await self._model_control.load(candidate, num_ctx, seconds)
        finally:
            del self._calls[candidate.server_model]


def _runner(candidate: TargetCandidate) -> Runner | None:
    """The loaded model, if a call would neither load it anew nor disturb a drain."""
    host = candidate.server_model.host
    runner = host.runners.get(candidate.server_model.model)
    return (
        runner if runner and host.config.up and not host.config.drain and candidate.runs_on(runner) else None
    )
