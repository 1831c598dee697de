"""The parts of one gateway, put together. All of them run on one event loop."""

from collections.abc import Mapping

from corral_gateway import limits
from corral_gateway.api.sessions.store import Store
from corral_gateway.config.files import FileSource
from corral_gateway.config.pushed import PushedSource
from corral_gateway.config.settings import CannotStart, Settings
from corral_gateway.http.authenticator import Authenticator
from corral_gateway.http.forwarding import Forwarder
from corral_gateway.http.tls import Trust
from corral_gateway.inference.core import Relay
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.model_control import ModelControl
from corral_gateway.inference.models import Models
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.sharing.local import LocalCoordinator
from corral_gateway.telemetry.gauges import ConfigErrors
from corral_gateway.telemetry.recorder import Recorder
from corral_gateway.upstream.client import Upstream
from corral_pool.puller import ModelPuller
from corral_pool.snapshot import Snapshot


def _sharing(settings: Settings, scheduler: Scheduler) -> LocalCoordinator:
    if settings.valkey is None:
        return LocalCoordinator()
    from corral_gateway.sharing.valkey import ValkeyCoordinator

    try:
        return ValkeyCoordinator(settings.valkey, scheduler, settings.replicas)
    except ValueError:
        raise CannotStart("--valkey takes a URL such as valkey://:PASSWORD@host:6379/0") from None


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        trust = Trust(settings.forward_ca, settings.forward_tls_name)
        self.authenticator = Authenticator(settings)
        self.inventory = Inventory()
        self.upstream = Upstream()
        scheduler = Scheduler(max(limits.WAITING_BYTES, 2 * settings.max_body_bytes))
        self.sharing = _sharing(settings, scheduler)
        self.dispatcher = Dispatcher(self.inventory, ModelControl(self.upstream), scheduler, self.sharing)
        self.recorder = Recorder(self.inventory, self.dispatcher, settings)
        self.digest = ""
        self._puller = None if settings.seal_key_file else ModelPuller()  # else the operator pulls
        self.source: FileSource | PushedSource
        if settings.seal_key_file:
            self.source = PushedSource(settings.seal_key_file, settings.snapshot_file, self._apply)
        else:
            self.source = FileSource(settings, self._apply)
        self.recorder.registry.register(ConfigErrors(lambda: self.config_errors))
        self.relay = Relay(
            self.inventory,
            self.dispatcher,
            self.upstream,
            self.recorder,
            settings.max_body_bytes,
            self.authenticator,
        )
        self.models = Models(self.inventory, self.dispatcher, self.relay)
        self.store = Store(settings.database, settings.session_ttl) if settings.keeps_chats else None
        url = settings.sessions_url
        self.chat_forwarder = Forwarder(url, settings.max_body_bytes, trust) if url else None

    @property
    def config_errors(self) -> Mapping[str, str]:
        return self.source.errors if isinstance(self.source, FileSource) else {}

    def _apply(self, snapshot: Snapshot) -> None:
        """Awaits nothing, so no request sees half a config."""
        self.authenticator.set_keys(
            snapshot.keys,
            required=snapshot.keys_required,
            workloads=snapshot.workloads,
            grants=snapshot.grants,
        )
        self.dispatcher.revoke(
            lambda call: not self.authenticator.keyring.still_allows(call.exchange.caller, call.request.model)
        )
        self.inventory.apply(snapshot)
        if self._puller:
            self._puller.follow(snapshot)
        self.recorder.counters.keep_only({endpoint.name for endpoint in snapshot.endpoints})
        self.digest = snapshot.digest()

    async def aclose(self) -> None:
        if self.store:
            await self.store.aclose()
        if self.chat_forwarder:
            await self.chat_forwarder.aclose()
        if self._puller:
            await self._puller.aclose()
        await self.dispatcher.aclose()
        await self.sharing.aclose()
        await self.inventory.aclose()
        self.recorder.close()
