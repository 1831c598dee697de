"""Builds the replies about usage and keys from the ledger, the budgets and the inventory."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date

from pydantic.alias_generators import to_camel

from corral_gateway.access.budgets import Budget, Spender, budgets_of
from corral_gateway.access.keys import Caller, Keyring
from corral_gateway.api.usage.schemas import (
    BudgetUse,
    KeyInfo,
    KeyList,
    OwnUsage,
    TeamInfo,
    Usage,
    local_time,
)
from corral_gateway.errors import GatewayError
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.usage.meter import Meter
from corral_gateway.usage.records import COUNTS, Query, Row
from corral_pool.names import model_key
from corral_pool.snapshot import Grant, Key, Snapshot


async def pool_usage(meter: Meter, inventory: Inventory, query: Query) -> Usage:
    rows, zone = await meter.query(query), meter.spending.calendar.zone
    unused = _unused_models(inventory, rows) if "model" in query.by else None
    return Usage(
        local_time(query.start, zone), local_time(query.end, zone), str(zone), query.by, rows, unused
    )


def _unused_models(inventory: Inventory, rows: Iterable[Row]) -> list[str]:
    """The models that servers have or should have, and that no row names. A route counts for its models."""
    stored = {key: model.listed for server in inventory.servers for key, model in server.models.items()}
    expected = {target.key: target.label for each in inventory.catalog.values() for target in each.expected}
    used = {model_key(str(name)) for name in {row["model"] for row in rows}}
    return sorted(name for key, name in (expected | stored).items() if key not in used)


async def own_usage(meter: Meter, caller: Caller) -> OwnUsage:
    if caller.budgets and meter.needs_sync(caller, 0):
        await meter.sync()
    _refuse_if_away(meter)
    spending, now = meter.spending, time.time()
    moment = spending.moment(now)
    start = spending.calendar.start_of(date.fromisoformat(f"{moment.names['month']}-01"))
    caller = spending.counted_as(caller, now)
    days = await meter.query(Query(start, int(moment.ends["day"]), ("day",), caller.name, caller.user))
    today = _sums([row for row in days if row["day"] == moment.names["day"]])
    budgets = [_budget_use(meter, budget) for budget in caller.budgets]
    return OwnUsage(caller.name, caller.team, caller.user, today, _sums(days), budgets)


def _sums(rows: Sequence[Row]) -> dict[str, int]:
    return {count: sum(int(row[count]) for row in rows) for count in COUNTS}


async def key_list(meter: Meter, keyring: Keyring, snapshot: Snapshot) -> KeyList:
    last_uses, problem = {}, ""
    try:
        _refuse_if_away(meter)
        if keyring.has_budgets:
            await meter.sync()
        last_uses = await meter.last_uses()
    except GatewayError as error:
        problem = error.message
    sources: dict[str, Key | Grant] = {key.name: key for key in snapshot.keys}
    sources |= {grant.name: grant for grant in snapshot.grants}
    keys = [
        _key_info(meter, caller, sources.get(name), last_uses.get(name))
        for name, caller in sorted(keyring.accounts.items())
    ]
    members = Counter(key.team for key in keys)
    teams = [
        TeamInfo(
            team.name,
            members[team.name],
            [_budget_use(meter, budget) for budget in budgets_of(Spender("team", team.name), team.budget)],
            f"its Secret {team.secret} is invalid, so its keys are refused" if team.broken else "",
        )
        for team in sorted(snapshot.teams, key=lambda team: team.name)
    ]
    return KeyList(str(meter.spending.calendar.zone), keys, teams, problem)


def _key_info(meter: Meter, caller: Caller, source: Key | Grant | None, last_use: float | None) -> KeyInfo:
    """The gateway's own token has no `source`."""
    zone = meter.spending.calendar.zone
    limits = caller.limits.model_dump(exclude_none=True, by_alias=False) if caller.limits else {}
    return KeyInfo(
        name=caller.name,
        service_account=source.service_account if isinstance(source, Grant) else "",
        admin=caller.admin,
        team=caller.team,
        models=source.models if source else None,
        priority=caller.priority,
        limits={to_camel(name): value for name, value in limits.items()},
        user_header=caller.user_header.decode(),
        budgets=[
            _budget_use(meter, budget, is_known=budget.spender.kind == "key")
            for budget in caller.budgets
            if budget.spender.kind != "team"
        ],
        last_used_at=local_time(last_use, zone) if last_use else None,
        expires_at=None if caller.expires is None else local_time(caller.expires, zone),
        is_expired=caller.expires is not None and time.time() >= caller.expires,
    )


def _budget_use(meter: Meter, budget: Budget, *, is_known: bool = True) -> BudgetUse:
    spending, now = meter.spending, time.time()
    used = spending.used(budget, now) if is_known and meter.has_totals else None
    left = None if used is None else max(0, budget.tokens - used)
    resets = local_time(spending.moment(now).ends[budget.period], spending.calendar.zone)
    return BudgetUse(budget.spender.kind, budget.period, budget.tokens, used, left, resets)


def _refuse_if_away(meter: Meter) -> None:
    """Saves the wait for a ledger that is known not to answer."""
    if meter.is_away:
        raise GatewayError(503, meter.problem or "the usage ledger does not answer", retry_after=5)
