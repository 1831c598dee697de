"""One bound on the request bodies that are being read or that wait for a slot. It does no I/O."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from corral_gateway.limits import WAITING_REQUEST_BYTES

_STALLED_SECONDS = 1.0


@dataclass(slots=True, eq=False)
class HeldBody:
    account: str
    began: float
    evict: Callable[[], None]  # ends its request, to make room for another
    expected: int = 0  # its size once it is whole, if that is known
    size: int = 0
    grew_at: float = math.inf  # infinite once it is whole


class BodyBudget:
    """Past the limit, the caller who holds the most loses a body. So a flood refuses only itself."""

    def __init__(self, limit: float) -> None:
        self.used = 0
        self._limit = limit
        self._bodies: dict[str, dict[HeldBody, None]] = {}  # all three by account; oldest first
        # Only a body that comes in parts can stall.
        self._uploads: dict[str, dict[HeldBody, None]] = {}
        self._bytes: Counter[str] = Counter()

    def charge(self, body: HeldBody, more: int, now: float, *, whole: bool = False) -> bool:
        """Counts `more` bytes of the body, until `release`. False if this body is the one that must go."""
        self._bodies.setdefault(body.account, {})[body] = None
        if not whole:
            self._uploads.setdefault(body.account, {})[body] = None
        self._bytes[body.account] += more
        self.used += more
        body.size, body.grew_at = body.size + more, math.inf if whole else now
        while self.used > self._limit:
            victim = self._victim(body, now)
            self.release(victim)
            if victim is body:
                return False
            victim.evict()
        return True

    @contextmanager
    def waiting(self, body: HeldBody, size: int, now: float) -> Iterator[None]:
        """Counts a request with a body of this size while it waits. With no room, it is evicted at once."""
        try:
            if not self.charge(body, size + WAITING_REQUEST_BYTES, now, whole=True):
                body.evict()
            yield
        finally:
            self.release(body)

    def release(self, body: HeldBody) -> None:
        """Stops counting the body. Doing so again changes nothing."""
        bodies = self._bodies.get(body.account, {})
        if body in bodies:
            del bodies[body]
            if uploads := self._uploads.get(body.account):
                uploads.pop(body, None)
            self._bytes[body.account] -= body.size
            self.used -= body.size
            if not bodies:
                del self._bodies[body.account], self._bytes[body.account]
                self._uploads.pop(body.account, None)

    def _victim(self, newcomer: HeldBody, now: float) -> HeldBody:
        """One of the heaviest caller's bodies: large before small, then stalled, then newest."""
        account = max(self._bodies, key=lambda name: (self._bytes[name], name == newcomer.account))
        bodies = self._bodies[account]
        large = self._bytes[account] / len(bodies) / 2

        def is_large(body: HeldBody) -> bool:
            return max(body.size, body.expected) >= large

        stalled = (body for body in self._uploads.get(account, ()) if now - body.grew_at > _STALLED_SECONDS)
        victim = max(filter(is_large, stalled), key=lambda body: body.began, default=None)
        return victim or next(filter(is_large, reversed(bodies)))
