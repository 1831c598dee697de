"""This gateway's side of the ledger: it gathers usage, sends it each second, and reads the totals."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator

from corral_gateway.access.budgets import Spender
from corral_gateway.access.calendar import Calendar
from corral_gateway.access.keys import Caller
from corral_gateway.access.spending import Spending
from corral_gateway.errors import GatewayError
from corral_gateway.slices import in_slices
from corral_gateway.usage.backlog import Backlog
from corral_gateway.usage.records import Batch, Ledger, Query, Reading, Row, Use
from corral_gateway.usage.sharing_check import SharingCheck
from corral_gateway.usage.spool import Spool

log = logging.getLogger(__name__)

NO_LEDGER = "this gateway keeps no usage: see --no-usage and --database, or usage.enabled in the chart"
_NOT_SHARED = "the replicas do not share a ledger: give them the same --database"

_INTERVAL_SECONDS = 1.0
_PATIENCE_SECONDS = 2.0  # a ledger that takes longer counts as away, until it has answered
_LATE_SECONDS = 0.9  # while an exchange takes longer, unsent usage is copied to disk


class Meter:
    def __init__(
        self,
        ledger: Ledger | None,
        calendar: Calendar,
        replicas: Callable[[], int],
        spool: Spool | None = None,
        *,
        check_sharing: bool = False,
    ) -> None:
        """`replicas` gives the number of gateways as far as it is known without the ledger.

        `check_sharing` is for a ledger in a file, which only replicas on this machine can share.
        """
        self.ledger = ledger
        self.spending = Spending(calendar)
        self.problem: str | None = None  # why the latest exchange failed
        self.dropped_requests = 0
        self.readers = 0  # the gateways that read this ledger; 0 until it has said so
        self.is_wait_futile = False  # set in a stop, when a ledger that has never answered fails again
        # Told when a budget may have room again for another reason than the end of a request of ours.
        self.on_room: Callable[[], None] = lambda: None
        self._replicas = replicas
        self._backlog = Backlog(spool)
        self._sharing = SharingCheck(is_needed=check_sharing)
        self._needs_totals = self._has_tried = self._has_answered = False
        self._periods: tuple[str, ...] = ()  # those of the latest reading
        self._cursor = ""
        self._began: float | None = None  # when the exchange that is out began
        self._wanted = asyncio.Event()
        self._next_round: asyncio.Event | None = None

    @property
    def is_away(self) -> bool:
        if self._began is None or self.problem is not None:
            return self.problem is not None
        return self._has_tried and time.monotonic() - self._began > _PATIENCE_SECONDS

    @property
    def has_totals(self) -> bool:
        return bool(self._periods)

    @property
    def unsent_rows(self) -> int:
        return self._backlog.rows

    @property
    def is_on_disk(self) -> bool:
        return self._backlog.is_on_disk

    def follow(self, *, needs_totals: bool) -> None:
        """Totals are read only while a key has a budget or names people."""
        if needs_totals and not self._needs_totals:
            self._has_tried = False
            self._wanted.set()
        self._needs_totals = needs_totals

    def record(
        self, caller: Caller, model: str, endpoint: str, requests: int, prompt: int, completion: int
    ) -> None:
        if self.ledger is None:
            return
        now = time.time()
        tallies = self.spending.of(caller, now)
        tallies.spend(prompt + completion)
        caller, moment = tallies.caller, tallies.moment
        day = moment.names["day"]
        use = Use(moment.hour, day, caller.name, caller.account, caller.team, caller.user, model, endpoint)
        if not self._backlog.add(use, requests, prompt, completion, now):
            self.dropped_requests += requests

    def needs_sync(self, caller: Caller, tokens: int) -> bool:
        """Whether the caller's budgets can be judged only after a `sync`, for a request of this size."""
        return not self._has_tried or self.spending.needs_ledger(caller, tokens, time.time())

    async def sync(self) -> None:
        """Sends what is gathered, and reads the totals. It returns without that if the ledger is away."""
        if self.ledger is None or self.is_away:
            return
        next_round = self._next_round = self._next_round or asyncio.Event()
        self._wanted.set()
        with contextlib.suppress(TimeoutError):
            # Before the first reading nothing is known, so a slow start must not pass for an outage.
            async with asyncio.timeout(_PATIENCE_SECONDS if self._has_tried else None):
                await next_round.wait()

    def check(self, caller: Caller) -> Spender | None:
        """Raises the refusal under the caller's budgets, or returns a spender that it must wait for."""
        if self.ledger is None:
            raise GatewayError(503, f"this key has a budget, but {NO_LEDGER}")
        if self._sharing.has_failed(time.monotonic()):  # each replica would grant the budget in full
            raise GatewayError(503, f"this key has a budget, but {_NOT_SHARED}")
        return self.spending.check(caller, time.time(), is_away=self.is_away)

    async def query(self, query: Query) -> list[Row]:
        return await (await self._synced_ledger()).query(query)

    async def last_uses(self) -> dict[str, float]:
        return await (await self._synced_ledger()).last_uses()

    def problems(self, *, has_budgets: bool) -> Iterator[str]:
        if self.ledger is None and has_budgets:
            yield f"Keys with a budget are refused, as {NO_LEDGER}"
        if self.problem:
            yield f"Usage waits to be stored: {self.problem}"
        if self.dropped_requests:
            yield f"The usage of {self.dropped_requests} requests was lost while the ledger was away"
        if self._sharing.has_failed(time.monotonic()) and has_budgets:
            yield f"Keys with a budget are refused, as {_NOT_SHARED}"
        elif 0 < self.readers < self._replicas():
            yield "Not all replicas use this ledger, so budgets do not hold: give them the same --database"

    async def run(self) -> None:
        """Exchanges with the ledger each second and on demand, until it is cancelled."""
        if self.ledger is None:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._backlog.keep_saved())
            # The first totals should include the leftovers, but a disk that hangs must not stop the meter.
            await asyncio.wait([tasks.create_task(self._backlog.take_leftovers())], timeout=_PATIENCE_SECONDS)
            tasks.create_task(self._backlog.watch_for_leftovers())
            while True:
                await self._round(self.ledger)

    async def drain(self, *waits: Coroutine[None, None, None], folder_lasts: bool = True) -> None:
        """Sends the rest after `run` has ended, until one of `waits` returns.

        What the ledger has not taken by then stays on disk. Unless it is safe there, it goes to the log.
        """
        self._needs_totals = False
        async with asyncio.TaskGroup() as tasks:
            saving = tasks.create_task(self._backlog.keep_saved())
            endings = [tasks.create_task(each) for each in (self._send_rest(), *waits)]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            for task in (saving, *endings):
                task.cancel()
        await self._backlog.save_or_log(folder_lasts=folder_lasts)

    async def _round(self, ledger: Ledger) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_INTERVAL_SECONDS):
                await self._wanted.wait()
        self._wanted.clear()
        this_round, self._next_round = self._next_round, None
        if self._needs_totals or not self._backlog.is_empty or self.problem:
            await self._exchange(ledger)
        if self._backlog.has_full_batch and self.problem is None:
            self._wanted.set()
        if this_round is not None:
            this_round.set()
        self.on_room()

    async def _send_rest(self) -> None:
        if self.unsent_rows and self.is_away:
            log.info("Waiting for the ledger to take the last usage. A second signal ends this")
        while self.ledger is not None and (self.unsent_rows or self._periods):
            await self._exchange(self.ledger, is_last=True)
            if self.problem is not None:
                if not self.unsent_rows:
                    return
                # A ledger that never worked is likely set up wrongly, and would only hold up every stop.
                self.is_wait_futile = not self._has_answered
                await asyncio.sleep(_INTERVAL_SECONDS / 4)

    async def _synced_ledger(self) -> Ledger:
        if self.ledger is None:
            raise GatewayError(404, NO_LEDGER)
        if self.unsent_rows:
            await self.sync()
        return self.ledger

    async def _exchange(self, ledger: Ledger, *, is_last: bool = False) -> None:
        periods = tuple(self.spending.moment(time.time()).names.values()) if self._needs_totals else ()
        cursor = self._cursor if periods == self._periods else ""
        batch = self._backlog.next_batch(periods, cursor, is_last)
        self._began = time.monotonic()
        lateness = asyncio.get_running_loop().call_later(_LATE_SECONDS, self._backlog.ledger_is_late.set)
        try:
            await self._backlog.send_leftovers(ledger)
            reading = await ledger.exchange(batch)
        except GatewayError as error:
            self._set_problem(error.message)
            self._backlog.ledger_is_late.set()
        else:
            await self._take(batch, reading)
            if self.is_away or not self._has_tried:
                self.spending.reconnected(time.time())
            self._set_problem(None)
            if not self._backlog.has_full_batch:
                self._backlog.ledger_is_late.clear()
            self._periods, self._cursor = periods, reading.cursor
            self._has_answered, self.readers = True, reading.readers if periods else 0
        finally:
            lateness.cancel()
            self._began = None
        self._has_tried |= bool(periods)
        replicas = self.spending.replicas = max(self.readers, self._replicas())
        self._sharing.note(replicas, self.readers, time.monotonic())

    async def _take(self, batch: Batch, reading: Reading) -> None:
        """Takes the ledger's answer to the batch that was out."""
        sent: defaultdict[tuple[str, Spender], int] = defaultdict(int)
        for use, counts in batch.rows:
            for counter in use.counters():
                sent[counter] += counts.tokens
        self._backlog.confirm()
        steps = self.spending.read(reading.totals, sent, time.time(), is_whole=reading.is_whole)
        async for _ in in_slices(steps):
            pass

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning("%s", f"Usage waits to be stored: {problem}" if problem else "The ledger is back")
        self.problem = problem
