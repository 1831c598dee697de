"""Finds out whether the other replicas read this gateway's SQLite file. A budget holds only if they do."""

import math

from corral_gateway.usage.records import READER_KEPT_SECONDS

# Within this, a replica that has joined reads a shared file, and one that has left is no longer counted.
_SETTLE_SECONDS = 15.0


class SharingCheck:
    """It takes times from the monotonic clock."""

    def __init__(self, *, is_needed: bool) -> None:
        self._is_needed = is_needed
        self._first_reading_at = self._fails_at = math.inf

    def has_failed(self, now: float) -> bool:
        return now >= self._fails_at

    def note(self, replicas: int, readers: int, now: float) -> None:
        """`readers` counts the gateways that read the file, and is 0 while that is unknown."""
        if readers:
            self._first_reading_at = min(self._first_reading_at, now)
        # Until then, the second reader may be a killed gateway that this one replaces.
        if readers > 1 and now > self._first_reading_at + READER_KEPT_SECONDS + _SETTLE_SECONDS:
            self._is_needed = False
        is_only_reader = self._is_needed and readers == 1 and replicas > 1
        self._fails_at = min(self._fails_at, now + _SETTLE_SECONDS) if is_only_reader else math.inf
