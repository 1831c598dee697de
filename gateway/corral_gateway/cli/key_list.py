"""Asks a gateway for its keys and teams, and prints them."""

import json
import sys
from collections.abc import Iterator

import msgspec

from corral_gateway.api.text import escape_controls
from corral_gateway.api.usage.schemas import BudgetUse, KeyInfo, KeyList
from corral_gateway.cli.admin_client import LEDGER_SECONDS, connect, read
from corral_gateway.cli.columns import Cell, lay_out, terminal_width
from corral_gateway.cli.usage import short_time


def run(url: str, key: str | None, *, as_json: bool) -> None:
    with connect(url, key, LEDGER_SECONDS) as http:
        found = read(http, "keys", msgspec.json.Decoder(KeyList).decode)
    print(json.dumps(msgspec.to_builtins(found)) if as_json else "\n".join(view(found, terminal_width())))
    if found.ledger_problem:
        cause = escape_controls(found.ledger_problem)
        print(f"Last uses are unknown, and the use of budgets may be behind: {cause}", file=sys.stderr)


def view(found: KeyList, width: int) -> Iterator[str]:
    if found.keys:
        names = ["Key", "Team", "Limits", "Budgets, in tokens", "Last use", "Expires"]
        unused = "unknown" if found.ledger_problem else "never"
        yield from lay_out(names, [_key(key, unused) for key in found.keys], width)
        yield f"\nTimes are in {escape_controls(found.timezone)}"
    else:
        yield "No keys"
    if found.teams:
        yield ""
        rows: list[list[Cell]] = [
            [team.name, team.keys, [team.problem] if team.problem else [*map(_budget, team.budgets)]]
            for team in found.teams
        ]
        yield from lay_out(["Team", "Keys", "Budgets, in tokens"], rows, width)


def _key(key: KeyInfo, unused: str) -> list[Cell]:
    entries = {
        "serviceAccount": key.service_account,
        "models": key.models is not None and (",".join(key.models) or "none"),
        "priority": key.priority,
        **{name: f"{value:,}" for name, value in key.limits.items()},
        "userHeader": key.user_header,
    }
    expiry = short_time(key.expires_at) if key.expires_at else "never"
    return [
        f"{key.name} (admin)" if key.admin else key.name,
        key.team,
        [f"{name} {value}" for name, value in entries.items() if value],
        [*map(_budget, key.budgets)],
        [short_time(key.last_used_at) if key.last_used_at else unused],
        [expiry, "expired"] if key.is_expired else [expiry],
    ]


def _budget(budget: BudgetUse) -> str:
    used = "" if budget.used is None else f"{budget.used:,} of "
    return f"{used}{budget.tokens:,} a {budget.period}" + (" per user" if budget.scope == "user" else "")
