"""Counters and histograms of requests. Label values come from config and inventory, never from a client.

They are plain numbers until a scrape: prometheus-client's own take a lock and check labels at each use.
"""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from corral_gateway.inference.call import Call
from corral_gateway.inventory.catalog import Target
from corral_gateway.telemetry.entry import Entry

_SECONDS = (
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    120.0,
    300.0,
    600.0,
    900.0,
    1800.0,
    3600.0,
)
_BOUNDS = [*map(str, _SECONDS), "+Inf"]
_WHERE = ["model", "ollama_endpoint"]
_CAUSES = (
    "bad_key",
    "bad_request",
    "forbidden",
    "over_limit",
    "queue_full",
    "queue_timeout",
    "quarantined",
    "too_large",
    "unavailable",
    "unknown_model",
)


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * len(_BOUNDS))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += 1
        self.total += seconds


@dataclass(slots=True)
class _Row:
    """One model on one endpoint."""

    requests: Counter[tuple[str, str, int]] = field(default_factory=Counter)  # by key, path and status
    tokens: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by key, type and source
    reasons: Counter[str] = field(default_factory=Counter)
    retries: int = 0
    loads: int = 0
    placed_tokens: float = 0.0
    cached_tokens: float = 0.0
    wait: _Histogram = field(default_factory=_Histogram)
    first_token: _Histogram = field(default_factory=_Histogram)
    duration: _Histogram = field(default_factory=_Histogram)


class Counters(Collector):
    def __init__(self) -> None:
        self._rows: defaultdict[tuple[str, str], _Row] = defaultdict(_Row)
        self._refusals = Counter(dict.fromkeys(_CAUSES, 0))
        self._endpoints: set[str] = set()

    def keep_only(self, endpoints: set[str]) -> None:
        """Drops the series of endpoints that have left the pool."""
        self._endpoints = endpoints
        for where in [where for where in self._rows if where[1] and where[1] not in endpoints]:
            del self._rows[where]

    def start_at_zero(self, uses: Iterable[tuple[str, Target]]) -> None:
        """For these callers of these targets, so that `increase()` sees their first request."""
        for caller, target in uses:
            tokens = self._row(target.label, target.server.endpoint.name).tokens
            for kind in ("prompt", "completion"):
                tokens[caller, kind, "reported"] += 0

    def ended(self, entry: Entry, call: Call | None, now: float) -> None:
        row, caller = self._row(entry.model, entry.endpoint), entry.caller
        row.requests[caller, entry.path, entry.status] += 1
        if entry.refusal:
            self._refusals[entry.refusal] += 1
        if call is None:
            return
        row.wait.observe(call.waited)
        row.duration.observe(now - call.began)
        if call.first_byte is not None:
            row.first_token.observe(call.first_byte - call.began)
        if entry.reason:
            row.reasons[entry.reason] += 1
        if (usage := call.usage) is None:
            return
        row.placed_tokens += entry.prompt_tokens
        row.cached_tokens += entry.prompt_tokens * call.cached_share
        if entry.prompt_tokens:
            row.tokens[caller, "prompt", "estimated" if usage.prompt is None else "reported"] += (
                entry.prompt_tokens
            )
        if entry.completion_tokens:
            source = "estimated" if usage.completion is None else "reported"
            row.tokens[caller, "completion", source] += entry.completion_tokens

    def retried(self, target: Target) -> None:
        self._row(target.label, target.server.endpoint.name).retries += 1

    def loading(self, target: Target) -> None:
        self._row(target.label, target.server.endpoint.name).loads += 1

    def _row(self, model: str, endpoint: str) -> _Row:
        # One that was removed while a request ran still counts, but must not get its series back.
        return self._rows[model, endpoint if endpoint in self._endpoints else ""]

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(name, text, labels=[*_WHERE, *labels])

        tokens = counter("corral_tokens", "Tokens used.", "key", "type", "source")
        requests = counter(
            "corral_requests", "Requests to run a model, by how they ended.", "key", "path", "status"
        )
        reasons = counter("corral_placements", "Requests, by why their server was chosen.", "reason")
        retries = counter("corral_retries", "Requests that moved on after failing here.")
        loads = counter("corral_model_loads", "Loads that this gateway caused.")
        prefix = counter(
            "corral_prefix_tokens",
            "Prompt tokens, by whether their slot was expected to hold them.",
            "result",
        )
        wait, first_token, duration = (
            HistogramMetricFamily(f"corral_{name}_seconds", text, labels=_WHERE)
            for name, text in (
                ("queue_wait", "How long a request waited for a slot."),
                ("time_to_first_token", "From a streamed request's arrival to its first chunk."),
                ("request_duration", "From a request's arrival to its end."),
            )
        )
        for where, row in self._rows.items():
            for labels, count in row.tokens.items():
                tokens.add_metric([*where, *labels], count)
            for (key, path, status), count in row.requests.items():
                requests.add_metric([*where, key, path, str(status)], count)
            for reason, count in row.reasons.items():
                reasons.add_metric([*where, reason], count)
            if where[1]:
                retries.add_metric(where, row.retries)
                loads.add_metric(where, row.loads)
            if row.placed_tokens:
                prefix.add_metric([*where, "hit"], row.cached_tokens)
                prefix.add_metric([*where, "miss"], row.placed_tokens - row.cached_tokens)
            for family, histogram in (
                (wait, row.wait),
                (first_token, row.first_token),
                (duration, row.duration),
            ):
                if any(histogram.counts):
                    buckets = [*zip(_BOUNDS, itertools.accumulate(histogram.counts), strict=True)]
                    family.add_metric(where, buckets, histogram.total)
        refusals = CounterMetricFamily(
            "corral_refusals", "Requests that the gateway turned away.", labels=["cause"]
        )
        for cause, count in self._refusals.items():
            refusals.add_metric([cause], count)
        yield from (tokens, requests, reasons, retries, loads, prefix, wait, first_token, duration, refusals)
