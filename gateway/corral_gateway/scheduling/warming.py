"""When to load a model that is declared warm. It is the last thing that a server is used for."""

from corral_gateway.scheduling.costs import ScoredCandidate
from corral_gateway.scheduling.fleet import Runner
from corral_gateway.scheduling.ticket import Candidate

# A model that was used within this time is live work.
LIVE_SECONDS = 300.0


def score_warm(candidate: Candidate, now: float) -> ScoredCandidate | None:
    """The load of a warm model, or None if it is loaded already or would be in the way."""
    server_model, host = candidate.server_model, candidate.server_model.host
    config = host.config
    if (
        not config.up
        or config.drain
        or not (config.loads and config.accepts_control)
        or server_model.model in host.runners
    ):
        return None
    if host.loading or host.seen_at < host.changed_at or any(model.waiting for model in host.server_models):
        return None
    if server_model.breaker.state(now) == "open" or host.breaker.state(now) != "closed":
        return None
    room, evictable = host.room, [runner for runner in host.runners.values() if _is_evictable(runner, now)]
    if room is None:
        # If it does not fit, Ollama chooses what goes, so all must be idle.
        fits = len(host.runners) < host.most_held or all(_is_idle(r, now) for r in host.runners.values())
        return ScoredCandidate(candidate, 0.0, 0.0, None, None, 0.0) if fits else None
    if room > 0 or evictable:
        victim = None if room > 0 else min(evictable, key=lambda runner: runner.idle_at)
        return ScoredCandidate(candidate, 0.0, 0.0, None, None, 0.0, victim)
    return None


def _is_idle(runner: Runner, now: float) -> bool:
    return not runner.busy and (runner.unused or now > runner.idle_at + LIVE_SECONDS)


def _is_evictable(runner: Runner, now: float) -> bool:
    return _is_idle(runner, now) and not runner.server_model.warm
