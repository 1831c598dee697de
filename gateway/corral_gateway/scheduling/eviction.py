"""What a runner is worth: the seconds that evicting one would lose, and that loading one more would save."""

import math

from corral_gateway.scheduling.demand import queue_length
from corral_gateway.scheduling.fleet import Host, Model, Runner, ServerModel
from corral_gateway.scheduling.prompt_cache import Prompt
from corral_gateway.scheduling.speed import LOAD, PROMPT

# How far ahead the effects of a load or an eviction are counted.
HORIZON = 45.0
# A forecast is halved for a runner that has been idle while this many requests were due.
_MISSED_REQUESTS = 3.0
# A load that is only forecast to pay must save this many times its own length.
_FORECAST_MARGIN = 2.0
# Trying whether a server has room may evict a model in use, so that takes this much more in losses.
_EXPLORING_SECONDS = 30.0
_NEWEST_DISPLACED = 8
_K = 1.0
_E = 0.7


def eviction_cost(runner: Runner, now: float) -> float:
    """The seconds that other requests would lose if this runner were evicted."""
    server_model, model = runner.server_model, runner.server_model.model
    load, cost, rate = server_model.speed.seconds(LOAD), caches_value(runner, now), _rate(model, now)
    if server_model.warm:  # it would be loaded again
        cost += 2 * load
    if model.slots > runner.parallel:
        left = queue_length(rate, max(model.capacity - runner.capacity, 1e-6), model.slots - runner.parallel)
        lost = HORIZON * (left - queue_length(rate, model.capacity, model.slots))
    else:
        # Its next request would load it again and evict something in turn. All that come meanwhile wait.
        gone = 2 * load
        lost = gone * (
            1 - math.exp(-rate * HORIZON) + model.waiting + len(runner.busy) + _K * rate * gone / 2
        )
    return cost + lost * _still_wanted(runner, now)


def preload_gain(
    server_model: ServerModel, victim: Runner | None, harm: float, at_stake: float, now: float
) -> float:
    """The seconds by which a further runner beats its cost: by the forecast, or by what has been lost.

    Losses count from when the runner that must go was last used, so two busy models never take turns.
    """
    host, model, load = server_model.host, server_model.model, server_model.speed.seconds(LOAD)
    victims = [victim] if victim else likely_victims(host) if host.may_be_full else []
    if any(runner.server_model.warm for runner in victims):
        return 0.0
    rate = _rate(model, now)
    after = queue_length(rate, model.capacity + server_model.capacity(), model.slots + server_model.parallel)
    forecast = HORIZON * (queue_length(rate, model.capacity, model.slots) - after)
    for runner in victims:
        if runner.server_model.model.slots == runner.parallel:
            # In place of a model's only runner, it lasts just until that model is asked for.
            forecast *= math.exp(
                -_rate(runner.server_model.model, now) * _still_wanted(runner, now) * HORIZON
            )
    used_at = max((now if runner.busy else runner.idle_at for runner in victims), default=-math.inf)
    lost = model.regret.since(used_at, now) + (at_stake if used_at < now else 0.0)
    if victims and victim is None:
        if any(runner.server_model.model.waiting for runner in victims):
            return 0.0
        lost = max(lost, model.regret.since(-math.inf, now) - _EXPLORING_SECONDS + _E * harm)
    return max(forecast - _FORECAST_MARGIN * load, lost - load) - harm


def likely_victims(host: Host) -> list[Runner]:
    """Those of which Ollama would evict one by itself. It takes an idle one if it can."""
    return [runner for runner in host.runners.values() if not runner.busy] or [*host.runners.values()]


def caches_value(runner: Runner, now: float) -> float:
    server_model, displaced = runner.server_model, runner.displaced
    prompts = [slot.prompt for slot in (*runner.idle, *runner.busy)]
    if kept := server_model.cache.least:
        prompts += [p for p in displaced.prompts[-_NEWEST_DISPLACED:] if displaced.depth(p) <= kept]
    return sum(cache_value(server_model, prompt, prompt.tokens, now) for prompt in prompts)


def cache_value(server_model: ServerModel, prompt: Prompt, tokens: float, now: float) -> float:
    """The worth of a cached prompt's tokens: the time to read them again, times the chance of a next turn."""
    chance = server_model.model.demand.returns(prompt.kind)
    chance *= math.exp(min(0.0, prompt.ends - now) / (3 * prompt.pause))
    return chance * tokens * server_model.speed.seconds(PROMPT)


def _still_wanted(runner: Runner, now: float) -> float:
    """The chance that the forecast still holds for a runner. It falls as requests fail to come."""
    model = runner.server_model.model
    if runner.busy or model.waiting:
        return 1.0
    missed = model.demand.rate(now) * runner.parallel / model.slots * (now - runner.idle_at)
    return 1 / (1 + (missed / _MISSED_REQUESTS) ** 2)


def _rate(model: Model, now: float) -> float:
    return model.demand.rate(now) + model.waiting / HORIZON
