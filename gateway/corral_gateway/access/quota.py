"""A key's limits, as pure sums. Each rate is a token bucket that holds a minute's worth and refills evenly.

sharing/exchange.lua does the same sums for all replicas at once.
"""

import math

from msgspec import Struct
from msgspec.structs import replace

from corral_gateway.errors import GatewayError
from corral_pool.snapshot import Limits

# The tokens reserved for an answer, before a key's first and at the least.
_FIRST_ANSWER, _LEAST_ANSWER = 1024, 128
_PROMISE_SECONDS = 60.0  # how late a client may come back


class Balance(Struct, frozen=True):
    """What is left after a request was admitted, or what was too little for it."""

    admitted: bool
    requests: float
    tokens: float
    full: bool = False  # the key had no place for one more request at once


def reservation(limits: Limits, prompt: int, answer: int) -> int:
    """The tokens to reserve for a request with this likely answer.

    That is at most the whole bucket, so that a large request can run at all. It then leaves a debt.
    """
    if not (most := limits.tokens_per_minute):
        return 0
    return int(min(prompt + min(answer, most / 4), most))


class Habits:
    """What one gateway remembers of a key's requests: how long its answers are, and one `Retry-After`.

    Small requests can take each token as it refills, so that a large one would never find enough. The large
    one that comes back when it was told to therefore gets in on credit.
    """

    __slots__ = ("_promised", "_promised_at", "answer", "is_claimed")

    def __init__(self) -> None:
        self.answer: float = _FIRST_ANSWER
        self.is_claimed = False  # a request is asking for the credit, which no other may then have
        self._promised, self._promised_at = 0, -math.inf

    def answered(self, tokens: int) -> None:
        self.answer = max(self.answer + (tokens - self.answer) / 4, _LEAST_ANSWER)

    def refused(self, tokens: int, retry_after: float, now: float) -> None:
        if tokens > 2 * self._promised or now > self._promised_at + _PROMISE_SECONDS:
            self._promised, self._promised_at = tokens, now + retry_after

    def is_promised(self, tokens: int, now: float) -> bool:
        is_due = 0 <= now - self._promised_at <= _PROMISE_SECONDS
        return is_due and self._is_like_promised(tokens) and not self.is_claimed

    def admitted(self, tokens: int) -> None:
        if self._is_like_promised(tokens):
            self._promised, self._promised_at = 0, -math.inf

    def _is_like_promised(self, tokens: int) -> bool:
        return self._promised / 2 < tokens <= 2 * self._promised


def _part(limit: int | None, replicas: int) -> float:
    return math.ceil(limit / replicas) if limit else math.inf


class Account:
    """One caller's open requests and buckets, on one gateway."""

    __slots__ = ("_at", "_most_requests", "_most_tokens", "open", "requests", "tokens")

    def __init__(self) -> None:
        self.open = 0
        self.requests = self.tokens = math.inf
        self._most_requests = self._most_tokens = math.inf  # the buckets' sizes at the last refill
        self._at = 0.0

    def admit(self, limits: Limits, tokens: int, now: float, replicas: int = 1) -> Balance:
        """Admits a request if this gateway's part of the limits has room for it."""
        self.refill(limits, now, replicas)
        full = self.open >= _part(limits.max_concurrent, replicas)
        admitted = not full and self.requests >= 1 and self.tokens >= min(tokens, self._most_tokens)
        if admitted:
            self.open, self.requests, self.tokens = self.open + 1, self.requests - 1, self.tokens - tokens
        return Balance(admitted, self.requests * replicas, self.tokens * replicas, full)

    def refill(self, limits: Limits, now: float, replicas: int = 1) -> None:
        self._most_requests = _part(limits.requests_per_minute, replicas)
        self._most_tokens = _part(limits.tokens_per_minute, replicas)
        self.requests, self.tokens = self._levels(now)
        self._at = now

    def follow(self, limits: Limits, balance: Balance, now: float, replicas: int) -> None:
        """Takes this gateway's part of the shared balance, to go on from if sharing stops."""
        self.refill(limits, now, replicas)
        self.open += balance.admitted
        self.requests, self.tokens = balance.requests / replicas, balance.tokens / replicas

    def is_idle(self, now: float) -> bool:
        """Whether nothing is open and the buckets are full again, so that a new account would do as well."""
        return not self.open and self._levels(now) == (self._most_requests, self._most_tokens)

    def _levels(self, now: float) -> tuple[float, float]:
        minutes = max(now - self._at, 1e-12) / 60
        return (
            min(self._most_requests, self.requests + minutes * self._most_requests),
            min(self._most_tokens, self.tokens + minutes * self._most_tokens),
        )

    def settle(self, more_tokens: int) -> None:
        self.open -= 1
        self.tokens -= more_tokens


def rate_headers(limits: Limits, balance: Balance) -> list[tuple[bytes, bytes]]:
    headers = []
    for name, limit, left in (
        (b"requests", limits.requests_per_minute, balance.requests),
        (b"tokens", limits.tokens_per_minute, balance.tokens),
    ):
        if limit:
            headers += [
                (b"x-ratelimit-limit-" + name, b"%d" % limit),
                (b"x-ratelimit-remaining-" + name, b"%d" % min(max(left, 0), limit)),
                (b"x-ratelimit-reset-" + name, b"%ds" % math.ceil(60 * max(limit - left, 0) / limit)),
            ]
    return headers


def may_wait(limits: Limits, balance: Balance, tokens: int, refundable: int, replicas: int) -> bool:
    """Whether a request that was not admitted waits its turn, and is not refused.

    It does if the key is full, or lacks only the `refundable` tokens that open requests may never use.
    """
    if balance.full or not refundable:
        return balance.full
    freed = replace(balance, tokens=balance.tokens + refundable * replicas)
    return _longest_refill(limits, freed, tokens, replicas)[1] <= 0


def over_limit(limits: Limits, balance: Balance, tokens: int, replicas: int) -> GatewayError:
    limit, wait = _longest_refill(limits, balance, tokens, replicas)
    return GatewayError(429, f"this key is limited to {limit}", retry_after=max(1, math.ceil(wait)))


def _longest_refill(limits: Limits, balance: Balance, tokens: int, replicas: int) -> tuple[str, float]:
    """The rate that is furthest from having room for a request, and the seconds until it has."""
    rpm, tpm = limits.requests_per_minute, limits.tokens_per_minute
    waits = {}
    if rpm:
        waits[f"{rpm} requests a minute"] = 60 * (replicas - balance.requests) / rpm
    if tpm:
        waits[f"{tpm} tokens a minute"] = 60 * (min(tokens * replicas, tpm) - balance.tokens) / tpm
    return max(waits.items(), key=lambda item: item[1], default=("", 0.0))
