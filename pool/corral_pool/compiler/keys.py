"""Compiles key Secrets: who may call, and within what limits. No message holds a value."""

import contextlib
import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from corral_pool.compiler.index import Index, Manifest, Rejected, labels_of, name_of, section
from corral_pool.compiler.secrets import BadValue, credential, is_upstream, section_of, text_of
from corral_pool.resources import KEY_SECRET, SECRET_LABEL, UPSTREAM_SECRET
from corral_pool.resources.errors import unknown_field
from corral_pool.snapshot import Grant, Key, Limits, hash_key
from corral_pool.verdicts import Problem, Verdict

_ENTRY_NAME = re.compile(r"[\w.-]{1,253}", re.ASCII)
_MOST_GLOBS = 256
_GLOB = re.compile(r"[\w./:@+*?-]{1,600}", re.ASCII)
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_SERVICE_ACCOUNT = re.compile(rf"{_LABEL}/(?:\*|[a-z0-9](?:[a-z0-9.-]{{0,251}}[a-z0-9])?)")
_MOST_PRIORITY = 1000
_MOST_LIMIT = 10**12


@dataclass
class Access:
    """The keys and grants of a pool, with a verdict for each Secret."""

    keys: list[Key] = field(default_factory=list)
    grants: dict[str, Grant] = field(default_factory=dict)  # by ServiceAccount
    verdicts: list[Verdict] = field(default_factory=list)


def compile_keys(index: Index) -> Access:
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
        else:
            problems = _add(access, owners, read)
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


def read_key_secret(secret: Manifest) -> Key | Grant:
    if labels_of(secret)[SECRET_LABEL] != KEY_SECRET:
        message = f"{SECRET_LABEL} must be {KEY_SECRET} or {UPSTREAM_SECRET}"
        raise Rejected(_invalid("metadata.labels", message))
    problems = _unknown_entries(secret)
    entries = {*section(secret, "data"), *section(secret, "stringData")}
    is_grant = "serviceAccount" in entries
    values: dict[str, Any] = {}
    for entry, read in _KEY_FIELDS.items():
        if entry in entries or (entry == "key" and not is_grant):
            try:
                values[entry] = read(secret, entry)
                if is_grant and entry in ("key", "previousKey", "admin") and values[entry]:
                    raise BadValue("cannot go with serviceAccount; give it a Secret of its own")
            except BadValue as error:
                problems.append(_invalid(f"{section_of(secret, entry)}.{entry}", str(error)))
    if problems:
        raise Rejected(*problems)
    limits = Limits(
        max_concurrent=values.get("maxConcurrent"),
        requests_per_minute=values.get("requestsPerMinute"),
        tokens_per_minute=values.get("tokensPerMinute"),
    )
    rights: dict[str, Any] = {
        "name": name_of(secret),
        "models": values.get("models"),
        "priority": values.get("priority", 0),
        "limits": None if limits == Limits() else limits,
    }
    if is_grant:
        return Grant(service_account=values["serviceAccount"], **rights)
    admin, previous = values.get("admin", False), values.get("previousKey")
    return Key(sha256=values["key"], previous_sha256=previous, admin=admin, **rights)


def _intended_accounts(secret: Manifest) -> list[str]:
    """The ServiceAccounts of a broken Secret, through a misspelt entry too. If in doubt, the namespace."""
    accounts = []
    for entry in map(str, [*section(secret, "data"), *section(secret, "stringData")]):
        if difflib.get_close_matches(entry.lower()[:64], ["serviceaccount"]):
            with contextlib.suppress(BadValue):
                text = (text_of(secret, entry) or "").lower().removeprefix("system:serviceaccount:")
                if _SERVICE_ACCOUNT.fullmatch(account := text.replace(":", "/")):
                    accounts.append(account)
                elif namespace := re.match(_LABEL, text):
                    accounts.append(f"{namespace[0]}/*")
    return accounts


def _invalid(field: str, message: str) -> Problem:
    return Problem("Accepted", "InvalidKey", field, message)


def _unknown_entries(secret: Manifest) -> list[Problem]:
    problems = []
    for home in ("data", "stringData"):
        if not isinstance(secret.get(home), Mapping | None):
            problems.append(_invalid(home, "must be a mapping of fields"))
        for name, value in sorted(section(secret, home).items(), key=lambda entry: str(entry[0])):
            if name in _KEY_FIELDS:
                continue
            # A slip such as {key:value} turns the value into a name, which must not be repeated.
            is_name = value is not None and _ENTRY_NAME.fullmatch(str(name))
            problems.append(
                _invalid(f"{home}.{name}" if is_name else home, unknown_field(name, [*_KEY_FIELDS]))
            )
    return problems


def _globs(secret: Manifest, entry: str) -> tuple[str, ...] | None:
    text = text_of(secret, entry)
    if text is None:
        return None
    if not text:
        raise BadValue("is empty; list the models, or remove the entry to allow them all")
    globs = tuple(glob.strip() for glob in text.split(",", _MOST_GLOBS))
    if len(globs) > _MOST_GLOBS:
        raise BadValue(f"may have at most {_MOST_GLOBS} patterns")
    for number, glob in enumerate(globs, 1):
        if not _GLOB.fullmatch(glob):
            fault = "is not a model name with optional * and ?" if glob else "is empty"
            raise BadValue(f"pattern {number} {fault}; write them as in: chat, qwen3:*")
    return globs


def _switch(secret: Manifest, entry: str) -> bool:
    text = text_of(secret, entry)
    if text is not None and text.lower() not in ("true", "false"):
        raise BadValue('must be "true" or "false"')
    return text is not None and text.lower() == "true"


def _hashed(secret: Manifest, entry: str) -> str:
    return hash_key(credential(secret, entry).encode())


def _number(least: int, most: int, secret: Manifest, entry: str) -> int:
    text = text_of(secret, entry) or ""
    if not (re.fullmatch("-?[0-9]{1,15}", text) and least <= int(text) <= most):
        advice = "; for no limit, remove the entry" if least == 1 else ""
        raise BadValue(f"must be a whole number from {least} to {most}{advice}")
    return int(text)


def _service_account(secret: Manifest, entry: str) -> str:
    text = text_of(secret, entry) or ""
    if not _SERVICE_ACCOUNT.fullmatch(text):
        raise BadValue("must be namespace/name or namespace/*, in lower case")
    return text


_KEY_FIELDS: dict[str, Callable[[Manifest, str], Any]] = {
    "key": _hashed,
    "previousKey": _hashed,
    "serviceAccount": _service_account,
    "admin": _switch,
    "models": _globs,
    "priority": partial(_number, -_MOST_PRIORITY, _MOST_PRIORITY),
    "maxConcurrent": partial(_number, 1, _MOST_LIMIT),
    "requestsPerMinute": partial(_number, 1, _MOST_LIMIT),
    "tokensPerMinute": partial(_number, 1, _MOST_LIMIT),
}
