"""The parts of one gateway, put together. All of them run on one event loop."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from corral_gateway import limits
from corral_gateway.access.body_budget import BodyBudget
from corral_gateway.access.calendar import Calendar
from corral_gateway.api.sessions.store import Store
from corral_gateway.config.files import FileSource
from corral_gateway.config.pushed import PushedSource
from corral_gateway.config.settings import CannotStart, Settings, read_timezone
from corral_gateway.http.authenticator import Authenticator
from corral_gateway.http.forwarding import Forwarder
from corral_gateway.http.tls import Trust
from corral_gateway.inference.admission import Admission
from corral_gateway.inference.core import Inference
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.keep_alive import KeepAlive
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.warming import Warmer
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.storage.location import identity, locate, own_folder
from corral_gateway.storage.threads import Storage
from corral_gateway.telemetry.budgets import BudgetMetrics
from corral_gateway.telemetry.gauges import ConfigErrors, Gauges
from corral_gateway.telemetry.recorder import Recorder
from corral_gateway.upstream.client import Upstream
from corral_gateway.upstream.connection import Origin
from corral_gateway.upstream.probing import watchers_probe
from corral_gateway.usage.database_ledger import DatabaseLedger
from corral_gateway.usage.meter import Meter
from corral_gateway.usage.records import Ledger
from corral_gateway.usage.remote_ledger import RemoteLedger
from corral_gateway.usage.spool import Spool
from corral_pool.puller import ModelPuller
from corral_pool.sealing import Seal
from corral_pool.snapshot import Snapshot


def _coordinator(settings: Settings, scheduler: Scheduler) -> LocalCoordinator:
    if settings.valkey is None:
        return LocalCoordinator()
    from corral_gateway.sharing.valkey import ValkeyCoordinator

    try:
        return ValkeyCoordinator(settings.valkey, scheduler, settings.replicas)
    except ValueError:
        raise CannotStart("--valkey takes a URL such as valkey://:PASSWORD@host:6379/0") from None


def _spool(settings: Settings) -> Spool | None:
    if not (settings.ledger_url or settings.keeps_usage) or sys.platform == "win32":
        return None

    def ledger_name() -> bytes:
        if settings.ledger_url and settings.seal_key_file:  # one address can lead to several pools in turn
            return settings.ledger_url.encode() + b" " + settings.seal_key_file.read_bytes().strip()
        return identity(settings.database).encode(errors="surrogateescape")

    try:
        return Spool(own_folder(), ledger_name)
    except CannotStart:  # with no home folder, usage waits in memory
        return None


class Gateway:
    """Only the `app` package sees this. Every part below it gets what it uses as arguments."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        trust = Trust(settings.forward_ca, settings.forward_tls_name)
        scheduler, upstream = Scheduler(), Upstream()
        self.authenticator = authenticator = Authenticator(settings)
        self.inventory = inventory = Inventory(watchers_probe)
        self.budget = BodyBudget(limits.held_body_bytes(settings.max_body_bytes))
        self.coordinator = coordinator = _coordinator(settings, scheduler)
        calendar = Calendar(read_timezone(settings.timezone))
        has_database = settings.keeps_chats or settings.keeps_usage
        self._storage = storage = Storage(settings.database) if has_database else None
        self._spool = spool = _spool(settings)
        is_file = settings.keeps_usage and isinstance(locate(settings.database), Path)
        self.meter = meter = Meter(
            self._ledger(trust),
            calendar,
            lambda: coordinator.replicas,
            spool,
            check_sharing=is_file and not settings.under_operator,
        )
        self.dispatcher = dispatcher = Dispatcher(inventory, scheduler, coordinator, self.budget)
        self.admission = admission = Admission(coordinator, meter, self.budget, lambda: authenticator.keyring)
        self._keep_alive = keep_alive = KeepAlive(ModelControl(upstream))
        self.inference = Inference(
            inventory,
            admission,
            meter,
            dispatcher,
            coordinator,
            upstream,
            keep_alive,
            lambda: authenticator.keyring,
            truncate=settings.truncate,
        )
        self._warmer = Warmer(self.inference, dispatcher, keep_alive)
        gauges = Gauges(
            inventory, admission, scheduler, dispatcher.demand, coordinator if settings.valkey else None
        )
        budgets = BudgetMetrics(meter, lambda: authenticator.keyring)
        self.recorder = Recorder(
            inventory, [gauges, budgets, ConfigErrors(self._config_errors)], request_log=settings.request_log
        )
        dispatcher.on_load = self.recorder.counters.loading
        self.digest = ""
        self._snapshot = Snapshot()
        # With a seal key, the operator pulls.
        self._puller = None if settings.seal_key_file else ModelPuller(on_notes=self._fill_inventory)
        self.source: FileSource | PushedSource
        if settings.seal_key_file:
            self.source = PushedSource(settings.seal_key_file, settings.snapshot_file, self._apply)
        else:
            self.source = FileSource(settings, self._apply)
        self.store = Store(storage, settings.session_ttl) if storage and settings.keeps_chats else None
        url = settings.sessions_url
        self.chat_forwarder = Forwarder(url, settings.max_body_bytes, trust) if url else None

    def seal(self) -> Seal:
        """The pool's seal as it is now. Only a gateway under an operator has one."""
        assert isinstance(self.source, PushedSource)
        return self.source.seal

    def problems(self) -> Iterator[str]:
        """What is wrong with the gateway's own parts, as sentences for the status."""
        for file, cause in self._config_errors().items():
            yield f"Changes to {file} are not in use: {cause}"
        if self.store and self.store.problem:
            yield f"Chats fail: {self.store.problem}"
        yield from self.meter.problems(has_budgets=self.authenticator.keyring.has_budgets)
        if self.settings.valkey is not None and not self.coordinator.connected:
            yield "Valkey is away: slots and quotas are not shared"

    async def aclose(self) -> None:
        if self.store:
            await self.store.aclose()
        if self.meter.ledger:
            await self.meter.ledger.aclose()
        if self._spool:
            self._spool.close()
        if self._storage:
            await self._storage.aclose()
        if self._puller:
            await self._puller.aclose()
        await self.inventory.aclose()  # first, as a probe can start a load
        await self._warmer.aclose()
        await self.inference.aclose()
        await self._keep_alive.aclose()
        await self.coordinator.aclose()
        self.recorder.close()

    def _ledger(self, trust: Trust) -> Ledger | None:
        if url := self.settings.ledger_url:
            return RemoteLedger(Origin(url, trust.context, trust.name), self.seal)
        return DatabaseLedger(self._storage) if self._storage and self.settings.keeps_usage else None

    def _config_errors(self) -> Mapping[str, str]:
        return self.source.errors if isinstance(self.source, FileSource) else {}

    def _apply(self, snapshot: Snapshot) -> None:
        """Swaps the config. It awaits nothing, so no request sees half of one."""
        self.authenticator.set_keys(
            snapshot.keys,
            required=snapshot.keys_required,
            workloads=snapshot.workloads,
            grants=snapshot.grants,
            teams=snapshot.teams,
        )
        keyring = self.authenticator.keyring
        self.meter.follow(needs_totals=keyring.has_budgets or keyring.names_people)
        self.dispatcher.revoke(lambda job: not keyring.still_allows(job.caller, job.request.model))
        self.admission.keys_changed()
        self._snapshot = snapshot
        self._fill_inventory()
        if self._puller:
            self._puller.follow(snapshot)
        self.recorder.counters.keep_only(
            {endpoint.name for endpoint in snapshot.endpoints}, {caller.name for caller in keyring.callers}
        )
        self.digest = snapshot.digest()

    def _fill_inventory(self) -> None:
        self.inventory.apply(self._puller.added_to(self._snapshot) if self._puller else self._snapshot)
