"""When to load a warm model, or give one its usual context back. A server does all else first."""

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.costs import ScoredCandidate
from corral_gateway.scheduling.fleet import Runner

# A model that was used within this time is live work.
LIVE_SECONDS = 300.0


def score_warm(candidate: Candidate, now: float) -> ScoredCandidate | None:
    """The load, or None if the model is loaded as it should be or the load would be in the way."""
    server_model, host = candidate.server_model, candidate.server_model.host
    config = host.config
    if not config.up or config.drain or not (config.loads and config.accepts_control):
        return None
    if host.loading or host.seen_at < host.changed_at or any(model.waiting for model in host.server_models):
        return None
    if server_model.breaker.state(now) == "open" or host.breaker.state(now) != "closed":
        return None
    if runner := host.runners.get(server_model.model):
        goes_back = runner.is_unneeded and not runner.busy and candidate.context_for(0) < (runner.size or 0)
        return ScoredCandidate(candidate, 0.0, 0.0, None, None, 0.0, runner) if goes_back else None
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
