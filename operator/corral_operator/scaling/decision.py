"""How many replicas an endpoint's workload should have. Pure.

Call `decide` whenever something changes, and every few seconds, with the history of the last decision.
An empty history is always safe: it only makes the servers stay for another `downAfter`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from corral_pool.report import Demand
from corral_pool.snapshot import Scale


@dataclass(frozen=True)
class Victim:
    """The server that goes if the replicas are lowered by one."""

    serving: bool = True
    drained: bool = False  # every gateway confirms the drain that the last decision asked for


@dataclass(frozen=True)
class Observation:
    """What is known of one endpoint at one moment."""

    replicas: int  # as the workload asks for, so with those that are still starting
    serving: int  # servers that are up and have their models, the victim among them
    demands: Sequence[Demand | None]  # one for each gateway; None if its report is missing
    victim: Victim | None = None  # None if that Pod has not started, or the workload picks its own
    pulling: bool = False  # a server is getting a declared model, and has not failed to
    unstored: bool = False  # a declared model that may be pulled has never been stored and described


@dataclass(frozen=True)
class History:
    """What one decision hands to the next."""

    replicas: int = 0  # as last observed
    needed_at: Mapping[int, float] = field(default_factory=dict)  # when each count was last needed


class Hold(Enum):
    """Why a server that is not needed stays for now."""

    MISSING_REPORT = auto()
    PULLING = auto()
    REQUESTS_WAIT = auto()
    OTHERS_NOT_SERVING = auto()


@dataclass(frozen=True)
class Decision:
    replicas: int  # to set now
    desired: int  # where the replicas are heading, always within the bounds
    history: History
    drain: bool = False  # whether the victim is to take no new requests
    hold: Hold | None = None


def decide(scale: Scale, history: History, seen: Observation, now: float) -> Decision:
    """Goes up at once, and down by one server that has not been needed for `downAfter`."""
    demands = [demand for demand in seen.demands if demand is not None]
    idle = min((each.idle_seconds for each in demands if each.idle_seconds is not None), default=math.inf)
    needed = min(max(_servers_for(demands, seen), int(seen.unstored)), scale.max)

    needs = [*history.needed_at.items(), (needed, now), (1, now - idle)]
    if seen.replicas > history.replicas:  # a server gets its full time, whoever added it
        needs.append((seen.replicas, now))
    needed_at = {count: at for count, at in sorted(needs) if now - at < scale.down_after}
    history = History(seen.replicas, needed_at)

    least = max(needed, scale.min, int(idle < scale.down_after))
    if least > seen.replicas:
        return Decision(least, least, history)
    desired = max(least, min(max(needed_at, default=0), seen.replicas, scale.max))
    if desired == seen.replicas:
        return Decision(desired, desired, history)
    if hold := _hold(scale, seen, desired):
        return Decision(seen.replicas, desired, history, hold=hold)
    if seen.victim and not seen.victim.drained:
        return Decision(seen.replicas, desired, history, drain=True)
    return Decision(seen.replicas - 1, desired, history)


def _servers_for(demands: Sequence[Demand], seen: Observation) -> int:
    """The servers that the requests fill. It is a total, so one that is starting is not asked for twice."""
    waiting = sum(demand.waiting for demand in demands)
    requests = waiting + sum(demand.running for demand in demands)
    if not requests:
        return 0
    busy = [demand for demand in demands if demand.running or demand.waiting]
    slots = max(demand.slots for demand in busy)
    is_known = any(demand.slots and not demand.may_have_more_slots for demand in busy)
    filled = math.ceil(requests / (slots or 1))
    # Reports are of different moments, so their sum can exceed what ever ran at once. Only a wait proves
    # a lack. With unknown slots, each new server must show what it takes before the next is added.
    if not waiting or (not is_known and seen.serving < seen.replicas):
        return min(filled, max(seen.replicas, 1))
    return filled if is_known else min(filled, seen.replicas + 1)


def _hold(scale: Scale, seen: Observation, desired: int) -> Hold | None:
    if not seen.demands or None in seen.demands:
        return Hold.MISSING_REPORT
    if seen.pulling:
        return Hold.PULLING
    if seen.replicas <= scale.max and any(demand and demand.waiting for demand in seen.demands):
        return Hold.REQUESTS_WAIT
    if seen.victim and seen.victim.serving and seen.serving <= desired:
        return Hold.OTHERS_NOT_SERVING
    return None
