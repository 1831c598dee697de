"""The usage that the ledger has yet to confirm: this gateway's own, and what ended gateways left on disk."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Iterable

import msgspec

from corral_gateway import limits
from corral_gateway.usage.messages import encode
from corral_gateway.usage.records import Batch, Counts, Ledger, Use
from corral_gateway.usage.spool import Leftover, Spool, is_too_old

log = logging.getLogger(__name__)

_BATCH_ROWS = 1000  # few, so that chats get SQLite's lock in between
_SAVE_SECONDS = 1.0
_LEFTOVER_SECONDS = 10.0  # between looks for the files of gateways that have ended


class Backlog:
    """One batch is out at a time, and stays unchanged until the ledger confirms it."""

    def __init__(self, spool: Spool | None) -> None:
        self.ledger_is_late = asyncio.Event()  # while it is set, the backlog is copied to the spool
        self._writer, self._number = secrets.token_hex(16), 0
        self._buffer: dict[Use, Counts] = {}
        self._sending: list[tuple[Use, Counts]] = []
        self._spool = spool
        self._leftovers: list[Leftover] = []
        self._has_saved = False  # the latest save worked
        self._has_changed = False  # since the latest save
        self._saved_number = 0  # of the last batch that the spool may have; 0 if it has none

    @property
    def rows(self) -> int:
        return len(self._buffer) + len(self._sending) + self._leftover_rows

    @property
    def is_empty(self) -> bool:
        return not (self._buffer or self._sending or self._leftovers)

    @property
    def has_full_batch(self) -> bool:
        return len(self._buffer) >= _BATCH_ROWS

    @property
    def is_on_disk(self) -> bool:
        """Whether the latest save worked, or there is nothing to save."""
        return self._has_saved or not (self._buffer or self._sending)

    @property
    def _leftover_rows(self) -> int:
        return sum(each.rows for each in self._leftovers)

    def add(self, use: Use, requests: int, prompt: int, completion: int, now: float) -> bool:
        """Returns whether there was room for it."""
        if (counts := self._buffer.get(use)) is None:
            if len(self._buffer) >= limits.UNSENT_USAGE_ROWS:
                return False
            counts = self._buffer[use] = Counts()
        counts.requests += requests
        counts.prompt_tokens += prompt
        counts.completion_tokens += completion
        counts.last_at = now
        self._has_changed = True
        return True

    def next_batch(self, periods: tuple[str, ...], cursor: str, is_last: bool) -> Batch:
        """The batch that is out, or else a new one of the oldest rows."""
        if not self._sending and self._buffer:
            self._number += 1
            oldest = [*itertools.islice(self._buffer, _BATCH_ROWS)]
            self._sending = [(use, self._buffer.pop(use)) for use in oldest]
        return Batch(self._writer, self._number, self._sending, periods, cursor, is_last)

    def confirm(self) -> None:
        """Forgets the batch that was out, which the ledger has stored."""
        self._sending = []

    async def keep_saved(self) -> None:
        """Keeps the spool up to date, until it is cancelled."""
        while self._spool:
            if not self._saved_number:
                await self.ledger_is_late.wait()
            await self.update_spool(must_save=self.ledger_is_late.is_set())
            await asyncio.sleep(_SAVE_SECONDS)

    async def update_spool(self, *, must_save: bool) -> None:
        """Saves what has changed, or deletes the file once the ledger has all that is in it."""
        if self._spool is None:
            return
        confirmed_number = self._number - bool(self._sending)
        if must_save and self._has_changed and (batches := self._own_batches()):
            self._has_changed, self._saved_number = False, batches[-1].number
            self._has_saved = await self._spool.save(batches)
            self._has_changed |= not self._has_saved
        elif 0 < self._saved_number <= confirmed_number:
            self._has_saved = False
            await self._spool.clear()
            self._saved_number = 0

    async def save_or_log(self, *, folder_lasts: bool) -> None:
        """Saves what is unsent at the end of a stop. What is not safe on disk goes to the log."""
        self._has_changed = True  # a save may have been cancelled
        await self.update_spool(must_save=True)
        if not (self.is_on_disk and folder_lasts):
            _log_unconfirmed(self._own_batches())
        elif self._spool and self._saved_number:
            log.warning("Unsent usage stays in %s, for the next gateway with this folder", self._spool.path)
        if not folder_lasts:
            _log_unconfirmed(batch for each in self._leftovers for batch in each.batches)

    async def watch_for_leftovers(self) -> None:
        while self._spool:
            await asyncio.sleep(_LEFTOVER_SECONDS)
            await self.take_leftovers()

    async def take_leftovers(self) -> None:
        if self._spool:
            taken = await self._spool.take_leftovers(self._leftover_rows)
            self._leftovers += taken

    async def send_leftovers(self, ledger: Ledger) -> None:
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

    def _own_batches(self) -> list[Batch]:
        """This gateway's unsent usage, numbered as it will be sent.

        The buffer keeps its order, so a row goes out in the batch that it has here, whatever is added later.
        A saved batch is thus part of the one sent under its number, and a replay counts nothing twice.
        """
        rows = [*self._buffer.items()]
        parts = [self._sending, *(rows[at : at + _BATCH_ROWS] for at in range(0, len(rows), _BATCH_ROWS))]
        return [Batch(self._writer, number, part) for number, part in enumerate(parts, self._number) if part]


def _log_unconfirmed(batches: Iterable[Batch]) -> None:
    for batch in batches:
        for use, counts in batch.rows:
            fields = msgspec.structs.asdict(use) | msgspec.structs.asdict(counts)
            log.error("The ledger has not confirmed this usage: %s", encode(fields).decode())
