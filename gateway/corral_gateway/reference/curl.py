"""A route's examples, as commands for a POSIX shell."""

import json
import shlex
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from corral_gateway.reference.entry import EXAMPLE_EMBEDDER, EXAMPLE_MODEL, FILE, FORM, Entry
from corral_gateway.reference.models import ExampleModels

ADDRESS = "http://127.0.0.1:2330"


def examples(entry: Entry, address: str, models: ExampleModels, *, needs_key: bool) -> dict[str, str]:
    """The commands, by their labels."""
    path = entry.path.format_map(
        {p.name: quote(models.chat, safe="/:") if p.name == "model" else p.example for p in entry.parameters}
    )
    is_implied = entry.body_type != FILE and entry.method == ("POST" if entry.example else "GET")
    method = "" if is_implied else "-I " if entry.method == "HEAD" else f"-X {entry.method} "
    target = f"{method}{shlex.quote(address)}{path}"
    key = ['-H "Authorization: Bearer $KEY"'] if needs_key else []
    body = _body(entry, _with_models(entry, models))
    commands = {"cURL": _joined(f"curl {target}", *key, *body)}
    if entry.next_turn:
        # sed and not jq, which many machines lack.
        take_id = r"""| sed -n 's/.*"session_id":"\([^"]*\)".*/\1/p')"""
        next_body = shlex.quote(json.dumps({**entry.next_turn, "session_id": "$SID"}))
        commands["Start a chat, and continue it"] = "\n".join(
            [
                _joined(f"SID=$(curl -sS {target}", *key, *body, take_id),
                _joined(f"curl {target}", *key, "-d " + next_body.replace("$SID", "'\"$SID\"'")),
            ]
        )
    return commands


def _with_models(entry: Entry, models: ExampleModels) -> dict[str, Any]:
    fields = dict(entry.example or {})
    for name in fields.keys() & {"from", "source"}:
        fields[name] = models.stored
    if "model" in fields and entry.path != "/api/pull":  # a pull takes a registry's name, not the pool's
        by_role = {EXAMPLE_MODEL: models.chat, EXAMPLE_EMBEDDER: models.embedder}
        fields["model"] = by_role.get(fields["model"], fields["model"])
    return fields


def _body(entry: Entry, fields: Mapping[str, Any]) -> list[str]:
    if not fields:
        return []
    if entry.body_type == FILE:
        return [f"-T {shlex.quote(fields['file'])}"]
    if entry.body_type == FORM:
        return [f"-F {shlex.quote(f'{name}={value}')}" for name, value in fields.items()]
    return [f"-d {shlex.quote(json.dumps(fields))}"]


def _joined(*lines: str) -> str:
    return " \\\n  ".join(lines)
