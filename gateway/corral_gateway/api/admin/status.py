"""Gathers what the status page and `corral status` show, from this replica and from the others."""

import asyncio
import contextlib
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from time import monotonic

from pydantic import ValidationError

from corral_gateway.api.admin.gaps import find_gaps
from corral_gateway.api.admin.merging import coverage, merge
from corral_gateway.api.admin.problems import find_problems
from corral_gateway.api.admin.schemas import (
    MOST_LISTED,
    MOST_SLOW,
    CallerStatus,
    Question,
    QueueStatus,
    ReplicaActivity,
    RequestStatus,
    RunningStatus,
    ServerStatus,
    Status,
    StepTotals,
)
from corral_gateway.api.admin.servers import server_statuses
from corral_gateway.config.settings import Settings
from corral_gateway.inference.admission import Admission
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.plans import JobTicket, queue_limit, queue_name
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.telemetry.history import Step
from corral_gateway.telemetry.recorder import Recorder
from corral_gateway.telemetry.requests import RequestFilter
from corral_gateway.usage.meter import Meter
from corral_pool.report import Report


@dataclass(frozen=True)
class StatusReader:
    settings: Settings
    inventory: Inventory
    admission: Admission
    dispatcher: Dispatcher
    recorder: Recorder
    coordinator: LocalCoordinator
    meter: Meter
    report: Callable[[], Report]
    own_problems: Callable[[], Iterable[str]]
    is_stopping: Callable[[], bool]

    async def read(self, question: Question) -> Status:
        """The servers and routes as this replica sees them, and the activity of all that answer."""
        inventory, settings = self.inventory, self.settings
        answers = await self.coordinator.ask_peers(question.model_dump_json().encode())
        report, servers = self._servers()
        await asyncio.sleep(0)  # in a large pool, each of these steps takes milliseconds
        gaps = find_gaps(inventory.servers, inventory.snapshot.routes if inventory.snapshot else ())
        await asyncio.sleep(0)
        replicas = [await self._activity(question, report, servers)]
        for body in answers.bodies if answers else ():
            with contextlib.suppress(ValidationError):  # it counts as no answer
                replicas.append(ReplicaActivity.model_validate_json(body))
        await asyncio.sleep(0)
        is_whole, sentence = coverage(
            len(replicas),
            max(1 + answers.peers if answers else 1, self.meter.readers),
            has_valkey=settings.valkey is not None,
            reached_valkey=answers is not None,
            may_have_peers=bool(settings.sessions_url) or settings.under_operator,
        )
        return Status(
            **dict(report, servers=servers),
            **dict(merge(replicas)),
            replica=replicas[0].host,
            whole_pool=is_whole,
            coverage=sentence,
            gaps=gaps,
        )

    async def answer_peer(self, question: bytes) -> bytes:
        activity = await self._activity(Question.model_validate_json(question), *self._servers())
        return activity.model_dump_json().encode()

    def _servers(self) -> tuple[Report, list[ServerStatus]]:
        report = self.report()
        return report, server_statuses(self.inventory, self.dispatcher.scheduler, report)

    async def _activity(
        self, question: Question, report: Report, servers: Sequence[ServerStatus]
    ) -> ReplicaActivity:
        wanted, requests = RequestFilter(question.find), self.recorder.requests
        latest = await requests.latest(wanted, MOST_LISTED)
        running = await requests.running(wanted, monotonic())
        now, waiting = monotonic(), [*self.admission.waiting(), *self.dispatcher.waiting()]
        steps, queues = self.recorder.history.steps(now), _queues(waiting, now)
        slowest = sorted((step.slowest for step in steps if step.slowest), key=lambda entry: -entry.total_ms)
        problems = find_problems(self.inventory, self.own_problems(), report, servers, queues)
        return ReplicaActivity(
            host=socket.gethostname(),
            port=self.settings.port,
            problems=["Shutting down", *problems] if self.is_stopping() else [*problems],
            queues=queues,
            callers=_callers(steps, waiting),
            steps=[*map(StepTotals.model_validate, steps[:-1])],
            failures=sum(step.failures for step in steps),
            slowest=[*map(RequestStatus.model_validate, slowest[:MOST_SLOW])],
            running=[*map(RunningStatus.model_validate, running[:MOST_LISTED])],
            running_count=len(running),
            latest=[*map(RequestStatus.model_validate, latest)],
        )


def _queues(waiting: list[JobTicket], now: float) -> list[QueueStatus]:
    by_name: defaultdict[str, list[JobTicket]] = defaultdict(list)
    for ticket in waiting:
        by_name[queue_name(ticket.served_model)].append(ticket)
    return [
        QueueStatus(
            name=name,
            waiting=len(tickets),
            limit=queue_limit(tickets[-1].served_model),
            longest_wait_ms=int(1000 * (now - min(ticket.arrived for ticket in tickets))),
        )
        for name, tickets in by_name.items()
    ]


def _callers(steps: list[Step], tickets: list[JobTicket]) -> list[CallerStatus]:
    requests: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for step in steps:
        requests.update(step.requests)
        tokens.update(step.tokens)
    waiting = Counter(ticket.job.caller.name for ticket in tickets)
    return [
        CallerStatus(name=name, requests=requests[name], tokens=tokens[name], waiting=waiting[name])
        for name in requests.keys() | waiting.keys()
    ]
