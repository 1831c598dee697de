"""Where the end of every request goes: the metrics, the log, its trace, and the status page."""

import itertools
import os
from collections.abc import Iterable, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from corral_gateway.access.keys import Caller
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.telemetry.counters import Counters
from corral_gateway.telemetry.entry import entry_for
from corral_gateway.telemetry.history import History
from corral_gateway.telemetry.request_log import RequestLog
from corral_gateway.telemetry.requests import Requests, asks_for_model
from corral_gateway.telemetry.tracing import open_tracer

if TYPE_CHECKING:  # the SDK is loaded only if traces are on
    from corral_gateway.telemetry.spans import RequestTrace

# Callers times models times endpoints. Past this, a series begins with its first request.
_MOST_ZEROS = 2000


class Recorder:
    def __init__(self, inventory: Inventory, gauges: Iterable[Collector], *, request_log: bool) -> None:
        self.counters = Counters()
        # These two are for the status page, and leave out requests that ask for no model's work.
        self.requests = Requests()
        self.history = History()
        self._tracer = open_tracer(os.environ)
        self._inventory = inventory
        self._log = RequestLog() if request_log else None
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        for collector in (self.counters, *gauges, *filter(None, [self._log])):
            self._registry.register(collector)

    def follow(self, exchange: HttpExchange) -> None:
        """Has the request listed while it runs, and recorded when it ends. `forget` must follow."""
        self.requests.open[exchange] = None
        if self._tracer is None:
            exchange.on_end = self._record
        else:
            exchange.trace = trace = self._tracer.begin(exchange)
            exchange.on_end = partial(self._record, trace=trace)

    def forget(self, exchange: HttpExchange) -> None:
        del self.requests.open[exchange]

    def scrape(self, callers: Iterable[Caller]) -> bytes:
        uses = {
            (caller.name, target.label, target.server.endpoint.name): target
            for caller, target in itertools.islice(self._uses(callers), 16 * _MOST_ZEROS)
        }
        self.counters.drop_idle_service_accounts(monotonic())
        self.counters.start_at_zero(itertools.islice(((use[0], t) for use, t in uses.items()), _MOST_ZEROS))
        return generate_latest(self._registry)

    def close(self) -> None:
        if self._log:
            self._log.close()
        if self._tracer:
            self._tracer.close()

    def _uses(self, callers: Iterable[Caller]) -> Iterator[tuple[Caller, Target]]:
        for caller in callers:
            for served_model in self._inventory.served_models_for(caller):
                yield from ((caller, target) for target in served_model.targets)

    def _record(
        self, exchange: HttpExchange, error: GatewayError | None, trace: "RequestTrace | None" = None
    ) -> None:
        now = monotonic()
        entry = entry_for(exchange, error, now)
        self.counters.ended(entry, exchange.outcomes, exchange.began, now)
        if asks_for_model(exchange):
            self.requests.add(entry)
            self.history.add(entry, now)
        if self._log:
            self._log.add(entry)
        if trace is not None:
            trace.end(entry)
