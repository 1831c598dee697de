"""Where the end of every request goes: the metrics, the log, its trace, and the status page."""

import itertools
import os
from collections.abc import Iterable, Iterator
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from prometheus_client import ProcessCollector, generate_latest

from corral_gateway.access.keys import Caller, Keyring
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.slices import in_slices
from corral_gateway.telemetry.counters import Counters
from corral_gateway.telemetry.entry import entry_for
from corral_gateway.telemetry.families import Collector
from corral_gateway.telemetry.history import History
from corral_gateway.telemetry.request_log import RequestLog
from corral_gateway.telemetry.requests import Requests, asks_for_model
from corral_gateway.telemetry.tracing import open_tracer

if TYPE_CHECKING:  # the SDK is loaded only if traces are on
    from corral_gateway.telemetry.spans import RequestTrace

# Callers times models times endpoints. Past this, a series begins with its first request.
_MOST_ZEROS = 2000
_PIECES_AT_ONCE = 50  # of the text; each is a line or a histogram


class Recorder:
    def __init__(self, inventory: Inventory, gauges: Iterable[Collector], *, request_log: bool) -> None:
        self.counters = Counters()
        # These two are for the status page, and leave out requests that ask for no model's work.
        self.requests = Requests()
        self.history = History()
        self._tracer = open_tracer(os.environ)
        self._inventory = inventory
        self._log = RequestLog() if request_log else None
        self._process = ProcessCollector(registry=None)
        self._collectors = [self.counters, *gauges, *filter(None, [self._log])]
        self._zeroed: tuple[object, object] = None, None  # the keyring and the catalog at the last scrape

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

    async def scrape(self, keyring: Keyring) -> bytes:
        """Copies the numbers at one moment. Other tasks run while their text is written."""
        self.counters.drop_idle_service_accounts(monotonic())
        catalog = self._inventory.catalog
        if self._zeroed[0] is not keyring or self._zeroed[1] is not catalog:
            self._zeroed = keyring, catalog
            self.counters.start_at_zero(self._first_uses(keyring.callers))
        families = [family for collector in self._collectors for family in collector.collect()]
        text = [generate_latest(self._process)]
        pieces = itertools.chain.from_iterable(family.text() for family in families)
        async for some in in_slices(iter(lambda: "".join(itertools.islice(pieces, _PIECES_AT_ONCE)), "")):
            text.append(some.encode())
        return b"".join(text)

    def close(self) -> None:
        if self._log:
            self._log.close()
        if self._tracer:
            self._tracer.close()

    def _first_uses(self, callers: Iterable[Caller]) -> Iterator[tuple[str, Target]]:
        """A caller's name and a target, for each of the token series that begin at 0."""
        seen: set[tuple[str, str, str]] = set()
        for caller, target in itertools.islice(self._uses(callers), 16 * _MOST_ZEROS):
            if (series := (caller.name, target.label, target.server.endpoint.name)) not in seen:
                seen.add(series)
                yield caller.name, target
            if len(seen) == _MOST_ZEROS:
                return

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
