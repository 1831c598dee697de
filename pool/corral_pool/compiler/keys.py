"""Compiles key Secrets: who may call, and within what limits. No message holds a value."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from corral_pool.compiler.index import Index, Manifest, Rejected, labels_of, name_of, section
from corral_pool.compiler.key_entries import ENTRIES, NAMESPACE, SERVICE_ACCOUNT
from corral_pool.compiler.secrets import BadValue, fault_of, is_upstream, section_of, text_of
from corral_pool.resources import KEY_SECRET, SECRET_LABEL, UPSTREAM_SECRET
from corral_pool.resources.errors import closest, unknown_field
from corral_pool.resources.lookalikes import with_cause
from corral_pool.snapshot import Grant, Key, Limits, Team, TokenBudget
from corral_pool.verdicts import Problem, Verdict

_ENTRY_NAME = re.compile(r"[\w.-]{1,253}", re.ASCII)
_BUDGETS = ("tokensPerDay", "tokensPerMonth")
_USER_BUDGETS = ("userTokensPerDay", "userTokensPerMonth")
_NO_LIMITS = {"team", "admin", "models", "priority", "expires", "userHeader"}


@dataclass
class Access:
    """The keys, grants and teams of a pool, with a verdict for each Secret."""

    keys: list[Key] = field(default_factory=list)
    grants: dict[str, Grant] = field(default_factory=dict)  # by ServiceAccount
    teams: dict[str, Team] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)


def compile_keys(index: Index, *, has_ledger: bool) -> Access:
    access = Access()
    owners: dict[str, str] = {}
    blocked: dict[str, Grant] = {}
    for name in index.oldest_first("Secret"):
        # Any other label value is taken for a broken key: a typo in it must not open the gateway.
        if all(map(is_upstream, index.copies("Secret", name))):
            continue
        problems: tuple[Problem, ...]
        try:
            read = read_key_secret(index.only("Secret", name))
        except Rejected as rejection:
            problems = rejection.problems
            # Without its Secret a sidecar caller has no limits, so a broken one must not just be skipped.
            for account in (
                each for copy in index.copies("Secret", name) for each in _intended_accounts(copy)
            ):
                blocked.setdefault(account, Grant(name=name, service_account=account, broken=True))
            # Likewise, without its Secret a team has no budget.
            for team in (each for copy in index.copies("Secret", name) for each in limited_teams(copy)):
                access.teams.setdefault(team, Team(name=team, secret=name, broken=True))
        else:
            problems = _add_team(access, read) if isinstance(read, Team) else _add(access, owners, read)
            if not (problems or has_ledger):
                problems = _without_ledger(index.only("Secret", name))
        access.verdicts.append(Verdict("Secret", name, problems))
    access.grants |= blocked
    return access


def _add(access: Access, owners: dict[str, str], read: Key | Grant) -> tuple[Problem, ...]:
    """Adds a key or grant, unless an older Secret claims the same caller."""
    claims: dict[str, str | None]
    if isinstance(read, Grant):
        what, claims = "serviceAccount", {"serviceAccount": read.service_account}
    else:
        what, claims = "key", {"key": read.sha256, "previousKey": read.previous_sha256}
    for entry, claim in claims.items():
        if claim in owners:
            message = f"Secret {owners[claim]} has the same {what}, and its name and rights apply"
            return (Problem("Accepted", "DuplicateKey", f"data.{entry}", message),)
    owners.update(dict.fromkeys(filter(None, claims.values()), read.name))
    if isinstance(read, Grant):
        access.grants[read.service_account] = read
    else:
        access.keys.append(read)
    return ()


def _add_team(access: Access, team: Team) -> tuple[Problem, ...]:
    if (older := access.teams.setdefault(team.name, team)) is team:
        return ()
    message = f"Secret {older.secret} is for the same team, and it is the one that counts"
    return (Problem("Accepted", "DuplicateKey", "data.team", message),)


def _without_ledger(secret: Manifest) -> tuple[Problem, ...]:
    """The problem of a budget that nothing counts. It stays in the snapshot, so that gateways refuse it."""
    message = "needs a ledger, so its callers get 503; set the chart's usage.enabled=true, or remove it"
    return tuple(
        Problem("Accepted", "NoLedger", f"{section_of(secret, entry)}.{entry}", message)
        for entry in (*_BUDGETS, *_USER_BUDGETS)
        if entry in _entries(secret)
    )


def read_key_secret(secret: Manifest) -> Key | Grant | Team:
    if labels_of(secret)[SECRET_LABEL] != KEY_SECRET:
        message = f"{SECRET_LABEL} must be {KEY_SECRET} or {UPSTREAM_SECRET}"
        raise Rejected(_invalid("metadata.labels", with_cause(message, labels_of(secret)[SECRET_LABEL])))
    entries = _entries(secret)
    faults = _mismatches(entries)
    values: dict[str, Any] = {}
    for entry, read in ENTRIES.items():
        if entry in entries and entry not in faults:
            try:
                values[entry] = read(secret, entry)
                if "serviceAccount" in entries and entry in ("key", "previousKey", "admin") and values[entry]:
                    raise BadValue("cannot go with serviceAccount; give it a Secret of its own")
            except BadValue as error:
                faults[entry] = fault_of(secret, entry, error)
    problems = _unknown_entries(secret)
    problems += [_invalid(f"{section_of(secret, e)}.{e}", faults[e]) for e in ENTRIES if e in faults]
    if problems:
        raise Rejected(*problems)
    return _built(name_of(secret), values)


def _entries(secret: Manifest) -> set[str]:
    return set(map(str, [*section(secret, "data"), *section(secret, "stringData")]))


def _mismatches(entries: set[str]) -> dict[str, str]:
    """What is wrong with having these entries together, by entry."""
    faults = {}
    if "userHeader" not in entries:
        faults = dict.fromkeys(
            entries.intersection(_USER_BUDGETS), "needs userHeader, which names the people"
        )
    if entries & {"key", "serviceAccount"}:
        return faults
    if "team" not in entries or _looks_like_key(entries):
        return faults | {"key": "is missing"}
    if entries.isdisjoint(_BUDGETS):
        return faults | {
            "key": "is missing; or, if this Secret is the team's, add tokensPerDay or tokensPerMonth"
        }
    misplaced = (
        "is not for a team's Secret, which takes tokensPerDay and tokensPerMonth; or else key is missing"
    )
    return dict.fromkeys(entries - {"team", *_BUDGETS}, misplaced)


def _looks_like_key(entries: set[str]) -> bool:
    """Whether a Secret is meant for a caller, even if its `key` or `serviceAccount` is misspelt."""
    return any(
        "key" in entry.lower() or entry.lower() == "token" or _resembles(entry, "key", "serviceAccount")
        for entry in entries
    )


def _resembles(entry: str, *names: str) -> bool:
    return closest(entry, ENTRIES) in names


def _built(name: str, values: Mapping[str, Any]) -> Key | Grant | Team:
    budget = _budget(values, *_BUDGETS)
    if "key" not in values and "serviceAccount" not in values:
        return Team(name=values["team"], secret=name, budget=budget)
    limits = Limits(
        max_concurrent=values.get("maxConcurrent"),
        requests_per_minute=values.get("requestsPerMinute"),
        tokens_per_minute=values.get("tokensPerMinute"),
    )
    rights: dict[str, Any] = {
        "name": name,
        "models": values.get("models"),
        "priority": values.get("priority", 0),
        "limits": None if limits == Limits() else limits,
        "team": values.get("team", ""),
        "expires": values.get("expires"),
        "budget": budget,
        "user_header": values.get("userHeader", ""),
        "user_budget": _budget(values, *_USER_BUDGETS),
    }
    if "serviceAccount" in values:
        return Grant(service_account=values["serviceAccount"], **rights)
    admin, previous = values.get("admin", False), values.get("previousKey")
    return Key(sha256=values["key"], previous_sha256=previous, admin=admin, **rights)


def _budget(values: Mapping[str, Any], day: str, month: str) -> TokenBudget | None:
    budget = TokenBudget(per_day=values.get(day), per_month=values.get(month))
    return None if budget == TokenBudget() else budget


def _intended_accounts(secret: Manifest) -> list[str]:
    """The ServiceAccounts of a broken Secret, through a misspelt entry too. If in doubt, the namespace."""
    accounts = []
    for entry in sorted(_entries(secret)):
        if difflib.get_close_matches(entry.lower()[:64], ["serviceaccount"]):
            with contextlib.suppress(BadValue):
                text = (text_of(secret, entry) or "").lower().removeprefix("system:serviceaccount:")
                if SERVICE_ACCOUNT.fullmatch(account := text.replace(":", "/")):
                    accounts.append(account)
                elif namespace := re.match(NAMESPACE, text):
                    accounts.append(f"{namespace[0]}/*")
    return accounts


def limited_teams(secret: Manifest) -> Iterator[str]:
    """The team that a Secret is meant to limit, also if it is broken or an entry is misspelt."""
    entries = _entries(secret)
    if not _looks_like_key(entries) and not entries <= _NO_LIMITS:
        for entry in sorted(entries):
            if _resembles(entry, "team"):
                with contextlib.suppress(BadValue):
                    yield ENTRIES["team"](secret, entry)


def _invalid(field: str, message: str) -> Problem:
    return Problem("Accepted", "InvalidKey", field, message)


def _unknown_entries(secret: Manifest) -> list[Problem]:
    problems = []
    for home in ("data", "stringData"):
        if not isinstance(secret.get(home), Mapping | None):
            problems.append(_invalid(home, with_cause("must be a mapping of fields", secret[home])))
        for name, value in sorted(section(secret, home).items(), key=lambda entry: str(entry[0])):
            if name in ENTRIES:
                continue
            # A slip such as {key:value} turns the value into a name, which must not be repeated.
            is_name = value is not None and _ENTRY_NAME.fullmatch(str(name))
            problems.append(_invalid(f"{home}.{name}" if is_name else home, unknown_field(name, [*ENTRIES])))
    return problems
