"""This gateway's side of the ledger: it gathers usage, sends it each second, and reads the totals."""

import asyncio
import contextlib
import itertools
import logging
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Iterator

import msgspec

from corral_gateway import limits
from corral_gateway.access.budgets import Spender
from corral_gateway.access.calendar import Calendar
from corral_gateway.access.keys import Caller
from corral_gateway.access.spending import Spending
from corral_gateway.errors import GatewayError
from corral_gateway.slices import in_slices
from corral_gateway.usage.messages import encode
from corral_gateway.usage.records import Batch, Counts, Ledger, Query, Reading, Row, Use
from corral_gateway.usage.spool import Leftover, Spool, is_too_old

log = logging.getLogger(__name__)

NO_LEDGER = "this gateway keeps no usage: see --no-usage and --database, or usage.enabled in the chart"
_NOT_SHARED = "the replicas do not share a ledger: give them the same --database"

_INTERVAL_SECONDS = 1.0
_PATIENCE_SECONDS = 2.0  # a ledger that takes longer counts as away, until it has answered
_LATE_SECONDS = 0.9  # usage then goes to disk, within two seconds of its request
_LEFTOVER_SECONDS = 10.0  # between looks for the files of gateways that have ended
_READER_SECONDS = (
    15.0  # within this, a new replica reads a shared ledger, and one that is gone stops counting
)
_BATCH_ROWS = 1000  # few, so that chats get SQLite's lock in between


class Meter:
    """One batch is out at a time. It is sent again unchanged until the ledger confirms it."""

    def __init__(
        self,
        ledger: Ledger | None,
        calendar: Calendar,
        replicas: Callable[[], int],
        spool: Spool | None = None,
        *,
        may_be_private: bool = False,
    ) -> None:
        """`replicas` gives the number of gateways as far as it is known without the ledger.

        `may_be_private` is for a file that other replicas cannot read, unless they are on this machine.
        """
        self.ledger = ledger
        self.spending = Spending(calendar)
        self.problem: str | None = None  # why the latest exchange failed
        self.dropped_requests = 0
        self.readers = 0  # the gateways that read this ledger; 0 until it has said so
        self.is_wait_futile = False  # in a stop, the ledger has failed, and it never did answer
        # Told when a budget may have room again for another reason than the end of a request of ours.
        self.on_room: Callable[[], None] = lambda: None
        self._replicas = replicas
        self._writer, self._number = secrets.token_hex(16), 0
        self._buffer: dict[Use, Counts] = {}
        self._sending: list[tuple[Use, Counts]] = []
        self._needs_totals = self._has_tried = self._has_answered = False
        self._periods: tuple[str, ...] = ()  # those of the latest reading
        self._cursor = ""
        self._began: float | None = None  # when the exchange that is out began
        self._wanted = asyncio.Event()
        self._next_round: asyncio.Event | None = None
        self._may_be_private = may_be_private  # until another gateway has read it
        self._reader_due_at = math.inf  # when a replica that has joined should have read it
        self._spool = spool
        self._leftovers: list[Leftover] = []
        self._is_late = asyncio.Event()  # set from a slow or failed exchange until the ledger has caught up
        self._has_saved = False  # the latest try worked
        self._has_news = False  # since the latest save
        self._saved_number = 0  # of the last batch that the spool may have; 0 if it has none

    @property
    def is_away(self) -> bool:
        if self._began is None or self.problem is not None:
            return self.problem is not None
        return self._has_tried and time.monotonic() - self._began > _PATIENCE_SECONDS

    @property
    def _is_private(self) -> bool:
        return self._may_be_private and time.monotonic() >= self._reader_due_at

    @property
    def has_totals(self) -> bool:
        return bool(self._periods)

    @property
    def unsent_rows(self) -> int:
        return len(self._buffer) + len(self._sending) + sum(each.rows for each in self._leftovers)

    @property
    def is_on_disk(self) -> bool:
        """Whether the spool takes what is unsent."""
        return self._has_saved or not (self._buffer or self._sending)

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
        if (counts := self._buffer.get(use)) is None:
            if len(self._buffer) >= limits.UNSENT_USAGE_ROWS:
                self.dropped_requests += requests
                return
            counts = self._buffer[use] = Counts()
        counts.requests += requests
        counts.prompt_tokens += prompt
        counts.completion_tokens += completion
        counts.last_at = now
        self._has_news = True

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
        if self._is_private:  # each replica would grant the budget in full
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
        if self._is_private and has_budgets:
            yield f"Keys with a budget are refused, as {_NOT_SHARED}"
        elif 0 < self.readers < self._replicas():
            yield "Not all replicas use this ledger, so budgets do not hold: give them the same --database"

    async def run(self) -> None:
        """Exchanges with the ledger each second and on demand, until it is cancelled."""
        if self.ledger is None:
            return
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_saved())
            # The first totals should include the leftovers, but a disk that hangs must not stop the meter.
            await asyncio.wait([tasks.create_task(self._take_leftovers())], timeout=_PATIENCE_SECONDS)
            tasks.create_task(self._watch_for_leftovers())
            while True:
                await self._round(self.ledger)

    async def drain(self, *waits: Coroutine[None, None, None], folder_lasts: bool = True) -> None:
        """Sends the rest after `run` has ended, until one of `waits` returns.

        What the ledger has not taken by then stays on disk. Unless it is safe there, it goes to the log.
        """
        self._needs_totals = False
        async with asyncio.TaskGroup() as tasks:
            saving = tasks.create_task(self._keep_saved())
            rivals = [tasks.create_task(each) for each in (self._send_rest(), *waits)]
            await asyncio.wait(rivals, return_when=asyncio.FIRST_COMPLETED)
            for task in (saving, *rivals):
                task.cancel()
        self._has_news = True
        await self._update_spool(must_save=True)
        if not (self.is_on_disk and folder_lasts):
            _log_unconfirmed(self._own_batches())
        elif self._spool and self._saved_number:
            log.warning("Unsent usage stays in %s, for the next gateway with this folder", self._spool.path)
        if not folder_lasts:
            _log_unconfirmed(batch for each in self._leftovers for batch in each.batches)

    async def _round(self, ledger: Ledger) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_INTERVAL_SECONDS):
                await self._wanted.wait()
        self._wanted.clear()
        this_round, self._next_round = self._next_round, None
        if self._needs_totals or self.unsent_rows or self._leftovers or self.problem:
            await self._exchange(ledger)
        if len(self._buffer) >= _BATCH_ROWS and self.problem is None:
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

    def _own_batches(self) -> list[Batch]:
        """The unsent usage, numbered as it will be sent.

        The buffer keeps its order, so a row goes out in the batch that it has here, whatever is added later.
        A saved batch is thus part of the one sent under its number, and a replay counts nothing twice.
        """
        rows = [*self._buffer.items()]
        parts = [self._sending, *(rows[at : at + _BATCH_ROWS] for at in range(0, len(rows), _BATCH_ROWS))]
        return [Batch(self._writer, number, part) for number, part in enumerate(parts, self._number) if part]

    async def _keep_saved(self) -> None:
        while self._spool:
            if not self._saved_number:
                await self._is_late.wait()
            await self._update_spool(must_save=self._is_late.is_set())
            await asyncio.sleep(_INTERVAL_SECONDS)

    async def _update_spool(self, *, must_save: bool) -> None:
        if self._spool is None:
            return
        confirmed_number = self._number - bool(self._sending)
        if must_save and self._has_news and (batches := self._own_batches()):
            self._has_news, self._saved_number = False, batches[-1].number
            self._has_saved = await self._spool.save(batches)
            self._has_news |= not self._has_saved
        elif 0 < self._saved_number <= confirmed_number:
            self._has_saved = False
            await self._spool.clear()
            self._saved_number = 0

    async def _watch_for_leftovers(self) -> None:
        while self._spool:
            await asyncio.sleep(_LEFTOVER_SECONDS)
            await self._take_leftovers()

    async def _take_leftovers(self) -> None:
        if self._spool:
            taken = await self._spool.take_leftovers(sum(each.rows for each in self._leftovers))
            self._leftovers += taken

    async def _send_leftovers(self, ledger: Ledger) -> None:
        while self._spool and self._leftovers:
            leftover = self._leftovers[0]
            if not leftover.batches:
                await self._spool.discard(self._leftovers.pop(0))
                continue
            if is_too_old(batch := leftover.batches[0]):
                log.error("A batch in %s is too old to send, as it could count twice", leftover.path)
                _log_unconfirmed([batch])
                await asyncio.sleep(0)
            else:
                await ledger.exchange(batch)
            del leftover.batches[0]

    async def _synced_ledger(self) -> Ledger:
        if self.ledger is None:
            raise GatewayError(404, NO_LEDGER)
        if self.unsent_rows:
            await self.sync()
        return self.ledger

    async def _exchange(self, ledger: Ledger, *, is_last: bool = False) -> None:
        if not self._sending and self._buffer:
            self._number += 1
            oldest = [*itertools.islice(self._buffer, _BATCH_ROWS)]
            self._sending = [(use, self._buffer.pop(use)) for use in oldest]
        periods = tuple(self.spending.moment(time.time()).names.values()) if self._needs_totals else ()
        cursor = self._cursor if periods == self._periods else ""
        self._began = time.monotonic()
        lateness = asyncio.get_running_loop().call_later(_LATE_SECONDS, self._is_late.set)
        try:
            await self._send_leftovers(ledger)
            reading = await ledger.exchange(
                Batch(self._writer, self._number, self._sending, periods, cursor, is_last)
            )
        except GatewayError as error:
            self._set_problem(error.message)
            self._is_late.set()
        else:
            await self._take(reading)
            if self.is_away or not self._has_tried:
                self.spending.reconnected(time.time())
            self._set_problem(None)
            if len(self._buffer) < _BATCH_ROWS:
                self._is_late.clear()
            self._periods, self._cursor = periods, reading.cursor
            self._has_answered, self.readers = True, reading.readers if periods else 0
        finally:
            lateness.cancel()
            self._began = None
        self._has_tried |= bool(periods)
        self._count_replicas()

    def _count_replicas(self) -> None:
        replicas = self.spending.replicas = max(self.readers, self._replicas())
        self._may_be_private &= self.readers <= 1
        due = min(self._reader_due_at, time.monotonic() + _READER_SECONDS)
        self._reader_due_at = due if self.readers and replicas > 1 else math.inf

    async def _take(self, reading: Reading) -> None:
        """Takes the ledger's answer to the batch that was out."""
        sent: defaultdict[tuple[str, Spender], int] = defaultdict(int)
        for use, counts in self._sending:
            for counter in use.counters():
                sent[counter] += counts.tokens
        self._sending = []
        steps = self.spending.read(reading.totals, sent, time.time(), is_whole=reading.is_whole)
        async for _ in in_slices(steps):
            pass

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning("%s", f"Usage waits to be stored: {problem}" if problem else "The ledger is back")
        self.problem = problem


def _log_unconfirmed(batches: Iterable[Batch]) -> None:
    for batch in batches:
        for use, counts in batch.rows:
            fields = msgspec.structs.asdict(use) | msgspec.structs.asdict(counts)
            log.error("The ledger has not confirmed this usage: %s", encode(fields).decode())
