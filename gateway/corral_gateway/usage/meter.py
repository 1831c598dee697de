"""This gateway's side of the ledger: it gathers usage, sends it each second, and reads the totals."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import msgspec

from corral_gateway import limits
from corral_gateway.access.budgets import Spender
from corral_gateway.access.calendar import Calendar
from corral_gateway.access.keys import Caller
from corral_gateway.access.spending import Spending
from corral_gateway.errors import GatewayError
from corral_gateway.usage.records import Batch, Counts, Ledger, Query, Reading, Row, Use

log = logging.getLogger(__name__)

NO_LEDGER = "this gateway keeps no usage: see --no-usage and --database, or usage.enabled in the chart"

_INTERVAL_SECONDS = 1.0
_PATIENCE_SECONDS = 2.0  # a ledger that takes longer counts as away, until it has answered
_BATCH_ROWS = 1000  # few, so that chats get SQLite's lock in between


class Meter:
    """One batch is out at a time. It is sent again unchanged until the ledger confirms it."""

    def __init__(self, ledger: Ledger | None, calendar: Calendar, replicas: Callable[[], int]) -> None:
        """`replicas` gives the number of gateways as far as it is known without the ledger."""
        self.ledger = ledger
        self.spending = Spending(calendar)
        self.problem: str | None = None  # why the latest exchange failed
        self.dropped_requests = 0
        self.readers = 0  # the gateways that read this ledger; 0 until it has said so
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
        return len(self._buffer) + len(self._sending)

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
        if 0 < self.readers < self._replicas():
            yield "Not all replicas use this ledger, so budgets do not hold: give them the same --database"

    async def run(self) -> None:
        """Exchanges with the ledger each second and on demand, until it is cancelled."""
        while self.ledger is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INTERVAL_SECONDS):
                    await self._wanted.wait()
            self._wanted.clear()
            this_round, self._next_round = self._next_round, None
            if self._needs_totals or self.unsent_rows or self.problem:
                await self._exchange(self.ledger)
            if len(self._buffer) >= _BATCH_ROWS and self.problem is None:
                self._wanted.set()
            if this_round is not None:
                this_round.set()
            self.on_room()

    async def drain(self, seconds: float, is_cut_short: Callable[[], bool]) -> None:
        """Sends the rest, after `run` has ended. What the ledger has not taken by then goes to the log."""
        # A ledger that never worked is set up wrongly, and would only hold up every stop.
        self._needs_totals, may_retry = False, self._has_answered
        if self.unsent_rows and self.is_away and may_retry:
            log.info("Waiting for the ledger to take the last usage. A second signal ends this")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.ledger is not None and (self.unsent_rows or self._periods):
                    await self._exchange(self.ledger, is_last=True)
                    if self.problem is not None:
                        if not (self.unsent_rows and may_retry) or is_cut_short():
                            break
                        await asyncio.sleep(_INTERVAL_SECONDS / 4)
        for use, counts in [*self._sending, *self._buffer.items()]:
            fields = msgspec.structs.asdict(use) | msgspec.structs.asdict(counts)
            log.error("The ledger has not confirmed this usage: %s", msgspec.json.encode(fields).decode())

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
        try:
            reading = await ledger.exchange(
                Batch(self._writer, self._number, self._sending, periods, cursor, is_last)
            )
        except GatewayError as error:
            self._set_problem(error.message)
        else:
            await self._take(reading)
            if self.is_away or not self._has_tried:
                self.spending.reconnected(time.time())
            self._set_problem(None)
            self._periods, self._cursor = periods, reading.cursor
            self._has_answered, self.readers = True, reading.readers if periods else 0
        finally:
            self._began = None
        self._has_tried |= bool(periods)
        self.spending.replicas = max(self.readers, self._replicas())

    async def _take(self, reading: Reading) -> None:
        """Takes the ledger's answer to the batch that was out."""
        sent: defaultdict[tuple[str, Spender], int] = defaultdict(int)
        for use, counts in self._sending:
            for counter in use.counters():
                sent[counter] += counts.tokens
        self._sending = []
        for _ in self.spending.read(reading.totals, sent, time.time(), is_whole=reading.is_whole):
            await asyncio.sleep(0)

    def _set_problem(self, problem: str | None) -> None:
        if problem != self.problem:
            log.warning("%s", f"Usage waits to be stored: {problem}" if problem else "The ledger is back")
        self.problem = problem
