"""Reconciles what we believe a server has loaded with what a probe saw."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from corral_gateway.scheduling.contexts import UNNEEDED_SECONDS
from corral_gateway.scheduling.fleet import Host, Runner, ServerModel
from corral_gateway.scheduling.leases import mark_loaded

# What fits depends on the models' sizes, so a limit that we learned is tested again now and then.
_FITS_FOR = 1800.0
_DECAY_AFTER = 900.0
# An idle runner that is still listed this long after a load could have evicted it is safe from that load.
_EVICTS_WITHIN = 0.5


@dataclass(frozen=True, slots=True)
class LoadedModel:
    """A model that a probe found loaded."""

    context: int | None = None
    expires: float = math.inf
    gpu_share: float | None = None


def reconcile(host: Host, seen: Mapping[ServerModel, LoadedModel], asked_at: float, now: float) -> bool:
    """Updates the host's runners from one probe. Returns whether the contexts on offer have changed."""
    expired = any([server_model.contexts.expire(now) for server_model in host.server_models.values()])  # noqa: C419
    if now > host.used_at + _DECAY_AFTER:
        host.used_at = now
        for server_model in host.server_models.values():
            server_model.speed.decay()
    if asked_at < host.changed_at or not host.config.loads:
        return expired
    host.seen_at, host.most_held = asked_at, max(host.most_held, len(seen))
    is_loading = host.loading is not None and host.loading.server_model not in seen
    missing = [runner for runner in host.runners.values() if runner.server_model not in seen]
    evicted = sum(_is_missing(runner, asked_at, now) for runner in missing)
    for runner in host.runners.values():
        if host.loading is None:
            runner.exposed = runner.at_risk = False
        elif not runner.busy and asked_at > max(runner.idle_at, host.changed_at) + _EVICTS_WITHIN:
            runner.at_risk = False
    if evicted:
        host.after_load -= evicted
        host.fits = host.most_held = max(len(seen) + is_loading, host.after_load, 1)
        host.fits_until = now + _FITS_FOR
        latest = max(host.runners.values(), key=lambda runner: runner.ready_at, default=None)
        if latest and latest.num_ctx and latest.is_grown:
            latest.note_needed(now)
    elif host.fits is not None and (now > host.fits_until or len(seen) > host.fits):
        host.fits = len(seen) if len(seen) > host.fits else None
    return any([expired, *(_is_present(server_model, loaded, now) for server_model, loaded in seen.items())])


def _is_missing(runner: Runner, asked_at: float, now: float) -> bool:
    """Handles a runner that the probe did not list. Returns whether a load has evicted it."""
    if runner.loading_since is not None or (not runner.busy and runner.idle_at > asked_at):
        return False
    if not runner.busy:
        runner.detach()
    elif all(slot.began < asked_at for slot in runner.busy):
        # Its requests wait inside the server for it to be loaded again.
        runner.loading_since = runner.ready_at = now
        runner.server_model.host.loading = runner
        runner.forget_caches()
    return runner.exposed and runner.expires > now and not runner.unloads


def _is_present(server_model: ServerModel, loaded: LoadedModel, now: float) -> bool:
    """Handles a model that the probe listed. Returns whether its default context was learned."""
    host = server_model.host
    runner = host.runners.get(server_model.model)
    if runner is None:
        # While we load, the server may still list the model that is making room.
        if host.loading is not None:
            return False
        runner = Runner(server_model, None, None, ready_at=now, idle_at=now)
        runner.attach()
    elif runner.loading_since is not None:
        if now < runner.ready_at:  # this may be the runner that it replaces
            return False
        mark_loaded(runner, now)
        return False
    elif runner.context not in (None, loaded.context):  # someone else reloaded it
        runner.load_options = runner.num_ctx = runner.needed_at = None
        runner.forget_caches()
    is_new, runner.context, runner.expires = runner.context is None, loaded.context, loaded.expires
    runner.is_unneeded = runner.needed_at is not None and now > runner.needed_at + UNNEEDED_SECONDS
    if loaded.context is None:
        return False
    contexts, known = server_model.contexts, server_model.contexts.default
    if is_new and runner.load_options is not None and runner.num_ctx is None:
        # It is read at each load, as Ollama lowers its default after it has run out of memory.
        contexts.default, contexts.failed_probes = loaded.context, 0
        if loaded.context != contexts.trained:
            host.default_context = loaded.context
    contexts.note_loaded(loaded.context, loaded.gpu_share, grown=runner.is_grown)
    return contexts.default != known
