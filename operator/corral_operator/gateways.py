"""Keeps every gateway on the current snapshot, and reads its report.

Each gateway has a task of its own, so a dead or slow one delays nobody else.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress

import httpx2
from pydantic import ValidationError

from corral_operator.metrics import Metrics
from corral_operator.reports import GatewayView, Reading
from corral_operator.store import SealedSnapshot
from corral_operator.targets import Target
from corral_operator.trigger import Trigger
from corral_pool.report import Report
from corral_pool.sealing import CHALLENGE_HEADER, Seal, SealError

_POLL_SECONDS = 2.0  # as often as gateways probe
_PROBING_POLL_SECONDS = 0.25  # while a first probe is under way
_PAUSE_SECONDS = 0.1  # between two long polls, in case they end at once
_CALL_SECONDS = 3.0
_TOLERATED_MISSES = 2  # a gateway that held the snapshot may miss this many reads before status says so

logger = logging.getLogger(__name__)


class _GatewayError(Exception):
    """A call to a gateway failed. The text goes into status, so it stays the same while the cause lasts."""

    def __init__(self, problem: str, *, answered: bool = True) -> None:
        super().__init__(problem)
        self.answered = answered


class _GatewayWorker:
    """The loop that pushes the snapshot to one gateway and polls its report."""

    def __init__(self, pusher: "SnapshotPusher", target: Target, stored: SealedSnapshot) -> None:
        self._pusher = pusher
        self._target = target
        self._stored = stored
        self._trigger = Trigger()
        self._error: _GatewayError | None = None
        self._misses = 0
        self._long_poll: asyncio.Timeout | None = None  # ends the one that is open
        self.report: Report | None = None
        self._partial: tuple[int, str] | None = None  # the revision and digest of a snapshot as it read it

    @property
    def skips_fields(self) -> bool:
        """Whether it took a snapshot and reports another digest, as an older release does for a new field.

        A higher revision would not help, and the operator would store one after another.
        """
        return self.report is not None and (self.report.revision, self.report.digest) == self._partial

    def update(self, target: Target, stored: SealedSnapshot) -> None:
        if (target, stored) == (self._target, self._stored):
            return
        if target.ready and not self._target.ready:
            self._error = None  # it failed while the Pod was starting, which says nothing now
        self._target, self._stored = target, stored
        self._trigger.fire()
        if self._long_poll and not self._long_poll.expired() and not self._holds():
            self._long_poll.reschedule(0)

    def _holds(self) -> bool:
        return self.report is not None and self._stored.is_held_by(self.report)

    def reading(self) -> Reading:
        return Reading(None) if self._misses else Reading(self.report, self._holds())

    def view(self) -> GatewayView:
        name, ready = self._target.name, self._target.ready
        holds = self._holds()
        if self._error is None:
            if self.report and holds:
                steady = self.report.model_copy(update={"demand": {}})
                return GatewayView(name, ready is not False, "current", steady)
            return GatewayView(name, ready is not False, "pending")
        if holds and self._misses <= _TOLERATED_MISSES:
            return GatewayView(name, ready is not False, "current")
        # With no kubelet to ask, a gateway is ready when it answers.
        ready = self._error.answered if ready is None else ready
        return GatewayView(name, ready, "failed", problem=str(self._error))

    async def run(self) -> None:
        while True:
            before = self.view()
            try:
                if not (self._may_long_poll() and await self._wait_for_demand()):
                    await self._sync(self._stored)
                if self.skips_fields:
                    raise _GatewayError("is an older release, and skips the fields that are new")
            except _GatewayError as error:
                if str(error) != str(self._error):
                    logger.warning("Gateway %s %s", self._target.name, error)
                self._error, self._misses = error, self._misses + 1
            else:
                if self._misses:
                    logger.info("Gateway %s answers", self._target.name)
                self._error, self._misses = None, 0
                if self.report and self._stored.is_refused_by(self.report):
                    self._pusher.on_gateway_ahead()
            after = self.view()
            if after != before:
                self._pusher.on_change()
            self._pusher.on_reading()
            pause = _PAUSE_SECONDS if self._may_long_poll() else _POLL_SECONDS
            await self._trigger.wait(_PROBING_POLL_SECONDS if after.probing else pause)

    def _may_long_poll(self) -> bool:
        """Whether the gateway reports demand. One that does not may be older, and would not wait."""
        if self._misses or not self.report or not self.report.demand:
            return False
        return self._holds() and not self.view().probing

    async def _wait_for_demand(self) -> bool:
        """Reads the report once demand rises or the wait ends. Returns False as soon as a push is due."""
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._long_poll:
                    self.report = await self._read(Seal(self._stored.seal_key), wait=_POLL_SECONDS)
        finally:
            self._long_poll = None
        return self._holds()

    async def _sync(self, stored: SealedSnapshot) -> None:
        seal = Seal(stored.seal_key)
        try:
            # One that proved itself a moment ago, and is behind, need not be asked first.
            if self._misses or self.report is None or self.report.revision >= stored.revision:
                report = self.report = await self._read(seal)
                if stored.is_held_by(report) or stored.is_refused_by(report):
                    return
            # A 409 means that it took a later one meanwhile, which the next report shows.
            reply = await self._call("PUT", "/config", (204, 409), content=stored.sealed)
            self._pusher.metrics.pushes.inc()
            report = self.report = await self._read(seal)
            if report.revision < stored.revision:
                raise _GatewayError("took the snapshot but does not hold it")
            if (
                reply.status_code == 204
                and report.revision == stored.revision
                and not stored.is_held_by(report)
            ):
                self._partial = report.revision, report.digest
        except _GatewayError:
            if self.report is None or not stored.is_held_by(self.report):
                self._pusher.metrics.push_failures.inc()
            raise

    async def _read(self, seal: Seal, wait: float = 0) -> Report:
        challenge = seal.new_challenge()
        reply = await self._call("GET", "/status", (200,), headers={CHALLENGE_HEADER: challenge}, wait=wait)
        try:
            return seal.open_report(reply.content, challenge)
        except (SealError, ValidationError):
            raise _GatewayError("sent a reply that is not a sealed report: is this its admin port?") from None

    async def _call(
        self,
        method: str,
        path: str,
        expected: tuple[int, ...],
        content: bytes | None = None,
        headers: dict[str, str] | None = None,
        wait: float = 0,
    ) -> httpx2.Response:
        url = self._target.url + path + (f"?wait={wait:g}" if wait else "")
        try:
            async with asyncio.timeout(_CALL_SECONDS + wait):
                response = await self._pusher.client.request(method, url, content=content, headers=headers)
        except (httpx2.HTTPError, TimeoutError):
            raise _GatewayError("does not answer on its admin port", answered=False) from None
        if response.status_code == 403:
            raise _GatewayError("does not have this pool's seal key")
        if response.status_code not in expected:
            raise _GatewayError(f"answered {response.status_code} to {method} {path}")
        return response


class SnapshotPusher:
    """Runs a worker for each gateway.

    `on_change` is called when a view changes, `on_gateway_ahead` when a gateway needs a higher revision,
    and `on_reading` after each try to read a report.
    """

    def __init__(
        self,
        tasks: asyncio.TaskGroup,
        client: httpx2.AsyncClient,
        metrics: Metrics,
        on_change: Callable[[], None],
        on_gateway_ahead: Callable[[], None],
    ) -> None:
        self._tasks = tasks
        self.client = client
        self.metrics = metrics
        self.on_change = on_change
        self.on_gateway_ahead = on_gateway_ahead
        self.on_reading: Callable[[], None] = lambda: None
        self._workers: dict[tuple[str, str], tuple[_GatewayWorker, asyncio.Task[None]]] = {}

    def deliver(self, stored: SealedSnapshot, targets: Iterable[Target]) -> None:
        """Starts to push this snapshot to exactly these gateways, and waits for none."""
        wanted = {(target.name, target.url): target for target in targets}
        for gone in self._workers.keys() - wanted.keys():
            self._workers.pop(gone)[1].cancel()
        for identity, target in wanted.items():
            if identity in self._workers:
                self._workers[identity][0].update(target, stored)
            else:
                worker = _GatewayWorker(self, target, stored)
                self._workers[identity] = worker, self._tasks.create_task(worker.run())

    def views(self) -> list[GatewayView]:
        return [self._workers[identity][0].view() for identity in sorted(self._workers)]

    def readings(self) -> list[Reading]:
        return [worker.reading() for worker, _ in self._workers.values()]

    def last_reports(self) -> list[Report]:
        """The reports that the next revision must suit."""
        return [
            worker.report for worker, _ in self._workers.values() if worker.report and not worker.skips_fields
        ]
