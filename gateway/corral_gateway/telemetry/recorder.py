"""Where the end of every request goes: the metrics, the log, its trace, and the list of the latest."""

import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator
from time import monotonic

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from corral_gateway.access.keys import Caller
from corral_gateway.config.settings import Settings
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.call import Call
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.telemetry.counters import Counters
from corral_gateway.telemetry.entry import Entry, call_entry, refused_entry
from corral_gateway.telemetry.gauges import Gauges
from corral_gateway.telemetry.history import History
from corral_gateway.telemetry.request_log import RequestLog
from corral_gateway.telemetry.tracing import open_tracer

_LATEST = 100
# Callers times models times endpoints. Past this, a series begins with its first request.
_MOST_ZEROS = 2000


class Recorder:
    def __init__(self, inventory: Inventory, dispatcher: Dispatcher, settings: Settings) -> None:
        self.counters = Counters()
        self.latest: deque[Entry] = deque(maxlen=_LATEST)
        self.tracer = open_tracer(os.environ)
        self.history = History()
        self._inventory = inventory
        self._log = RequestLog() if settings.request_log else None
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self.counters)
        self.registry.register(Gauges(inventory, dispatcher, has_valkey=settings.valkey is not None))
        if self._log:
            self.registry.register(self._log)
        dispatcher.on_load = self.counters.loading

    def ended(self, call: Call) -> None:
        now = monotonic()
        entry = call_entry(call, now)
        self._keep(entry, call, now)
        if call.trace is not None:
            call.trace.end(entry, call)

    def refused(self, exchange: HttpExchange, refusal: GatewayError) -> None:
        entry = refused_entry(exchange, refusal)
        self._keep(entry, None, monotonic())
        if self.tracer is not None:
            self.tracer.begin(exchange).end(entry, None)

    def scrape(self, callers: Iterable[Caller]) -> bytes:
        uses = {
            (caller.name, target.label, target.server.endpoint.name): target
            for caller, target in itertools.islice(self._uses(callers), 16 * _MOST_ZEROS)
        }
        self.counters.start_at_zero(itertools.islice(((use[0], t) for use, t in uses.items()), _MOST_ZEROS))
        return generate_latest(self.registry)

    def close(self) -> None:
        if self._log:
            self._log.close()
        if self.tracer:
            self.tracer.close()

    def _uses(self, callers: Iterable[Caller]) -> Iterator[tuple[Caller, Target]]:
        for caller in callers:
            for served_model in self._inventory.served_models_for(caller):
                yield from ((caller, target) for target in served_model.targets)

    def _keep(self, entry: Entry, call: Call | None, now: float) -> None:
        self.counters.ended(entry, call, now)
        self.latest.append(entry)
        self.history.add(entry, now)
        if self._log:
            self._log.add(entry)
