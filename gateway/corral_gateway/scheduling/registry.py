"""The servers and models that the scheduler knows."""

from collections.abc import Iterable

from corral_gateway.scheduling.fleet import Host, HostConfig, Model, ServerModel
from corral_gateway.scheduling.speed import SpeedEstimate


class Registry:
    def __init__(self) -> None:
        self.hosts: dict[str, Host] = {}
        self._models: dict[str, Model] = {}
        self._stale = False  # where waiting requests may go has changed

    def set_host(self, name: str, config: HostConfig) -> Host:
        """Adds or updates a server. That takes effect at the next event, such as `replan`."""
        if (host := self.hosts.get(name)) is None:
            host = self.hosts[name] = Host(name, config)
        if config != host.config:
            if config.up and not host.config.up:  # the probes saw it go and come back
                host.breaker.succeeded()
                for server_model in host.server_models.values():
                    server_model.slots.try_again()
            host.config, self._stale = config, True
            for runner in [*host.runners.values()]:
                if not (config.up or runner.busy):
                    runner.detach()
        return host

    def server_model(
        self, host: Host, weights: str, parallel: int | None, split: int = 1, ahead: int = 0
    ) -> ServerModel:
        """Adds or updates a model on a server. Slots that are not declared are learned."""
        model = self._models.get(weights) or self._models.setdefault(weights, Model(weights))
        if (server_model := host.server_models.get(model)) is None:
            server_model = ServerModel(
                host, model, SpeedEstimate(model.speed_profile, host.speed_profile, host.slowdown)
            )
            for other in host.server_models.values():
                server_model.slots.follow(other.slots)
                server_model.cache.follow(other.cache)
            host.server_models[model] = server_model
        server_model.slots.declared, server_model.slots.split = parallel, split
        server_model.slots.ahead = ahead // split
        if runner := host.runners.get(model):
            runner.measure()
        return server_model

    def find_server_model(self, host_name: str, weights: str) -> ServerModel | None:
        host, model = self.hosts.get(host_name), self._models.get(weights)
        return host.server_models.get(model) if host and model else None

    def keep_only(self, names: Iterable[str], server_models: Iterable[ServerModel]) -> None:
        """Forgets all other servers and models, but for those that are still running."""
        kept_names, kept = set(names), set(server_models)
        for name, host in [*self.hosts.items()]:
            if name not in kept_names:
                self.set_host(name, HostConfig(up=False))
                if not host.running:
                    del self.hosts[name]
            host.server_models = {
                model: server_model
                for model, server_model in host.server_models.items()
                if server_model in kept or model in host.runners
            }
        self._models = {model.weights: model for host in self.hosts.values() for model in host.server_models}
