"""Counters and histograms of requests. Label values come from config and inventory, never from a client.

They are plain numbers until a scrape: prometheus-client's own take a lock and check labels at each use.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import get_args

from corral_gateway.access.keys import ANONYMOUS
from corral_gateway.config import open_files
from corral_gateway.errors import ResumeOutcome
from corral_gateway.inference.job import Outcome
from corral_gateway.inventory.catalog import Target
from corral_gateway.telemetry.entry import Entry
from corral_gateway.telemetry.families import SECONDS, Family, counter, histogram

_WHERE = ("model", "ollama_endpoint")
_NO_RESUMES = {(outcome,): 0 for outcome in get_args(ResumeOutcome)}
_SOURCES = ("reported", "estimated")
_SERVICE_ACCOUNT_SECONDS = 24 * 3600
_CAUSES = (
    "bad_key",
    "bad_request",
    "does_not_fit",
    "forbidden",
    "not_found",
    "over_budget",
    "over_limit",
    "prompt_too_long",
    "queue_full",
    "queue_timeout",
    "quarantined",
    "too_large",
    open_files.CAUSE,
    "unavailable",
    "unknown_model",
)


@dataclass(slots=True)
class _Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(SECONDS) + 1))
    total: float = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.total += seconds


@dataclass(slots=True)
class _Row:
    """One model on one endpoint."""

    requests: Counter[tuple[str, str, int]] = field(default_factory=Counter)  # by key, path and status
    tokens: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by key, type and source
    reasons: Counter[tuple[str]] = field(default_factory=Counter)
    resumes: Counter[tuple[str]] = field(default_factory=Counter)  # by outcome
    retries: int = 0
    loads: int = 0
    growths: int = 0
    truncated: int = 0
    placed_tokens: float = 0.0
    cached_tokens: float = 0.0
    wait: _Histogram = field(default_factory=_Histogram)
    first_token: _Histogram = field(default_factory=_Histogram)
    duration: _Histogram = field(default_factory=_Histogram)


class Counters:
    def __init__(self) -> None:
        self._rows: defaultdict[tuple[str, str], _Row] = defaultdict(_Row)
        self._refusals = Counter(dict.fromkeys(_CAUSES, 0))
        self._endpoints: set[str] = set()
        self._keys: set[str] = set()
        self._service_accounts: dict[str, float] = {}  # when each last called

    def keep_only(self, endpoints: set[str], keys: set[str]) -> None:
        """Drops the series of the endpoints and the keys that have left the config."""
        self._drop_callers(self._keys - keys)
        self._endpoints, self._keys = endpoints, keys
        for where in [where for where in self._rows if where[1] and where[1] not in endpoints]:
            del self._rows[where]

    def drop_idle_service_accounts(self, now: float) -> None:
        """Drops their series by age, as no config says that a ServiceAccount is gone."""
        idle = {name for name, at in self._service_accounts.items() if at < now - _SERVICE_ACCOUNT_SECONDS}
        self._drop_callers(idle)
        for name in idle:
            del self._service_accounts[name]

    def start_at_zero(self, uses: Iterable[tuple[str, Target]]) -> None:
        """Begins these token series at 0, so that `increase()` sees their first request."""
        for caller, target in uses:
            tokens = self._row(target.label, target.server.endpoint.name).tokens
            for kind in ("prompt", "completion"):
                tokens[caller, kind, "reported"] += 0

    def ended(self, entry: Entry, outcomes: Sequence[Outcome], began: float, now: float) -> None:
        """Counts a request once, and each of its jobs where that one ran."""
        row, caller = self._row(entry.model, entry.endpoint), self._caller_label(entry.caller, now)
        row.requests[caller, entry.path, entry.status] += 1
        if entry.refusal:
            self._refusals[entry.refusal] += 1
        if not outcomes:
            return
        waited, first_byte = 0.0, None
        for outcome in outcomes:
            waited, first_byte = waited + outcome.waited, first_byte or outcome.first_byte
            if outcome.parts:
                row.truncated += entry.truncated
                for part in outcome.parts:
                    self._count_job(part, caller, None, is_part=True)
            else:
                self._count_job(outcome, caller, row if outcome is outcomes[-1] else None)
        row.wait.observe(waited)
        row.duration.observe(now - began)
        if first_byte is not None:
            row.first_token.observe(first_byte - began)

    def refused_connection(self) -> None:
        self._refusals[open_files.CAUSE] += 1

    def loading(self, target: Target, grown: bool) -> None:
        # A shared server's loads go to the endpoint under which `corral_model_loaded` has it.
        row = self._row(target.label, target.server.host_name.partition("/")[0])
        row.loads += 1
        row.growths += grown

    def _count_job(self, outcome: Outcome, caller: str, row: _Row | None, *, is_part: bool = False) -> None:
        for target in outcome.retried:
            self._row(target.label, target.server.endpoint.name).retries += 1
        for resume in outcome.resumes:
            self._row(resume.source.label, resume.source.server.endpoint.name).resumes[(resume.outcome,)] += 1
        if (placement := outcome.placement) is None:
            return
        row = row or self._row(placement.target.label, placement.target.server.endpoint.name)
        if placement.reason:
            row.reasons[(placement.reason,)] += 1
        if (tokens := outcome.tokens) is None:
            return
        row.truncated += placement.truncated and not is_part
        row.placed_tokens += tokens.prompt
        row.cached_tokens += (
            tokens.prompt * placement.cached_share if tokens.cached is None else tokens.cached
        )
        if tokens.prompt:
            row.tokens[caller, "prompt", _SOURCES[tokens.prompt_estimated]] += tokens.prompt
        if tokens.completion:
            row.tokens[caller, "completion", _SOURCES[tokens.completion_estimated]] += tokens.completion

    def _caller_label(self, name: str, now: float) -> str:
        if name in self._keys or name == ANONYMOUS.name:
            return name
        if "/" in name:
            self._service_accounts[name] = now
            return name
        return ""  # a key that was removed while its request ran must not get its series back

    def _drop_callers(self, names: set[str]) -> None:
        for row in self._rows.values() if names else ():
            for request in [labels for labels in row.requests if labels[0] in names]:
                del row.requests[request]
            for use in [labels for labels in row.tokens if labels[0] in names]:
                del row.tokens[use]

    def _row(self, model: str, endpoint: str) -> _Row:
        # An endpoint that was removed while a request ran still counts, but must not get its series back.
        return self._rows[model, endpoint if endpoint in self._endpoints else ""]

    def collect(self) -> Iterator[Family]:
        tokens = counter("tokens", "Tokens used.", *_WHERE, "key", "type", "source")
        requests = counter("requests", "Requests, by how they ended.", *_WHERE, "key", "path", "status")
        reasons = counter("placements", "Requests, by why their server was chosen.", *_WHERE, "reason")
        retries = counter("retries", "Requests that moved on after failing here.", *_WHERE)
        resumes = counter(
            "resumes", "Streams that stopped short here, by what came next.", *_WHERE, "outcome"
        )
        loads = counter("model_loads", "Loads that this gateway caused.", *_WHERE)
        growths = counter("context_growths", "Loads with a larger context than the usual one.", *_WHERE)
        truncated = counter("truncated", "Prompts that were cut, as was asked for.", *_WHERE)
        text = "Prompt tokens, by whether they were cached: as the server reports, or else as expected."
        prefix = counter("prefix_tokens", text, *_WHERE, "result")
        wait = histogram("queue_wait", "How long a request waited for its key's turn and a slot.", *_WHERE)
        text = "From a streamed request's arrival to its first chunk."
        first_token = histogram("time_to_first_token", text, *_WHERE)
        duration = histogram("request_duration", "From a request's arrival to its end.", *_WHERE)
        for (model, endpoint), row in self._rows.items():
            tokens.add_each(row.tokens, model, endpoint)
            if endpoint:
                retries.add(row.retries, model, endpoint)
                loads.add(row.loads, model, endpoint)
                growths.add(row.growths, model, endpoint)
                truncated.add(row.truncated, model, endpoint)
            if row.requests:
                requests.add_each(row.requests, model, endpoint)
            if row.reasons:
                reasons.add_each(row.reasons, model, endpoint)
            # Stops are rare, so each outcome begins at 0, and `increase()` sees its first.
            if row.resumes or (endpoint and any(row.first_token.counts)):
                resumes.add_each(_NO_RESUMES | row.resumes, model, endpoint)
            if row.placed_tokens:
                prefix.add(row.cached_tokens, model, endpoint, "hit")
                prefix.add(row.placed_tokens - row.cached_tokens, model, endpoint, "miss")
            for family, seen in ((wait, row.wait), (first_token, row.first_token), (duration, row.duration)):
                if any(seen.counts):
                    family.add(seen.counts, seen.total, model, endpoint)
        refusals = counter("refusals", "Requests that the gateway turned away.", "cause")
        for cause, count in self._refusals.items():
            refusals.add(count, cause)
        yield from (tokens, requests, reasons, retries, resumes, loads, growths, truncated, prefix)
        yield from (wait, first_token, duration, refusals)
