"""What a runner is worth: the seconds that evicting one would lose, and that loading one more would save."""

import math

from corral_gateway.scheduling.demand import HORIZON, queue_length
from corral_gateway.scheduling.fleet import Host, Model, Runner, ServerModel
from corral_gateway.scheduling.prompt_cache import Prompt
from corral_gateway.scheduling.speed import LOAD, PROMPT

# A forecast is halved for a runner that has been idle while this many requests were due.
_MISSED_REQUESTS = 3.0
# A load that is only forecast to pay must save this many times its own length.
_FORECAST_MARGIN = 2.0
# Finding out if a server has room may evict a model in use. That takes this much more regret, but as it
# happens once and may pay for good, only this share of its harm counts.
_EXPLORING_SECONDS = 30.0
_EXPLORING_HARM = 0.3
_MOST_RETURNS = 0.9
_NEWEST_DISPLACED = 8


def eviction_cost(runner: Runner, now: float) -> float:
    """The seconds that other requests would lose if this runner were evicted."""
    # Every waiting request asks this of many runners at the same moment.
    key = now, runner.server_model.model.slots, len(runner.busy)
    if runner.worth[0] != key:
        runner.worth = (
            key,
            caches_value(runner, now) + _service_value(runner, now) * _still_wanted(runner, now),
        )
    is_warm = runner.server_model.warm  # it would be loaded again
    return runner.worth[1] + (2 * runner.server_model.speed.seconds(LOAD) if is_warm else 0.0)


def _service_value(runner: Runner, now: float) -> float:
    """The waiting that the runner spares its model's requests, if they go on coming as they have."""
    model = runner.server_model.model
    rate = _rate(model, now)
    if model.slots > runner.parallel:
        left = queue_length(rate, max(model.capacity - runner.capacity, 1e-6), model.slots - runner.parallel)
        return HORIZON * (left - queue_length(rate, model.capacity, model.slots))
    # Its next request would load it again and evict something in turn. All that come meanwhile wait.
    gone = 2 * runner.server_model.speed.seconds(LOAD)
    return gone * (1 - math.exp(-rate * HORIZON) + model.waiting + len(runner.busy) + rate * gone / 2)


def preload_gain(
    server_model: ServerModel, victim: Runner | None, harm: float, at_stake: float, now: float
) -> float:
    """The seconds by which a further runner beats its load and its `harm`: by the forecast, or by the regret.

    `at_stake` is what a waiting request is still about to lose. Regret counts from when the runner that must
    go was last used, so two busy models never take turns.
    """
    host, model, load = server_model.host, server_model.model, server_model.speed.seconds(LOAD)
    victims = [victim] if victim else likely_victims(host) if host.may_be_full else []
    explores = victim is None and bool(victims)
    if any(r.server_model.warm or (explores and r.server_model.model.waiting) for r in victims):
        return 0.0
    used_at = max((now if runner.busy else runner.idle_at for runner in victims), default=-math.inf)
    regret = model.regret.since(used_at, now) + at_stake - harm if used_at < now else -harm
    if explores:
        regret = max(regret, model.regret.since(-math.inf, now) - _EXPLORING_SECONDS - _EXPLORING_HARM * harm)
    return max(regret - load, _forecast_gain(server_model, victims, now) - harm - _FORECAST_MARGIN * load)


def _forecast_gain(server_model: ServerModel, victims: list[Runner], now: float) -> float:
    model = server_model.model
    if victims and not model.served:  # the forecast would rest on guesses alone
        return 0.0
    rate = _rate(model, now)
    after = queue_length(rate, model.capacity + server_model.capacity(), model.slots + server_model.parallel)
    gain = HORIZON * (queue_length(rate, model.capacity, model.slots) - after)
    for runner in victims:
        if (other := runner.server_model.model).slots == runner.parallel:
            # In place of a model's only runner, it lasts just until that model is asked for.
            gain *= math.exp(-_rate(other, now) * _still_wanted(runner, now) * HORIZON)
    return gain


def likely_victims(host: Host) -> list[Runner]:
    """Those of which Ollama would evict one by itself. It takes an idle one if it can."""
    return [runner for runner in host.runners.values() if not runner.busy] or [*host.runners.values()]


def caches_value(runner: Runner, now: float) -> float:
    """The worth of all the prompts that the runner is known to keep."""
    server_model = runner.server_model
    prompts = [slot.prompt for slot in (*runner.idle, *runner.busy)]
    if server_model.cache.least:
        prompts += runner.displaced.kept(server_model.cache, _NEWEST_DISPLACED)
    return sum(cache_value(server_model, prompt, prompt.tokens, now) for prompt in prompts)


def cache_value(server_model: ServerModel, prompt: Prompt, tokens: float, now: float) -> float:
    """The worth of a cached prompt's tokens: the time to read them again, times the chance of a next turn."""
    chance = min(server_model.model.demand.returns(prompt.kind), _MOST_RETURNS)
    # The longer a conversation outlasts its last pause, the likelier it is that it has ended.
    later = chance / (1 + 2 * (max(now - prompt.ends, 0.0) / prompt.pause) ** 2)
    chance = later / (later + 1 - chance)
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
