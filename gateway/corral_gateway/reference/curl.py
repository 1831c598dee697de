"""A route's example, as a command for a POSIX shell."""

import json
import shlex

from corral_gateway.reference.entry import FILE, FORM, Entry

ADDRESS = "http://127.0.0.1:2330"


def command(entry: Entry, *, needs_key: bool) -> str:
    path = entry.path.format_map({parameter.name: parameter.example for parameter in entry.parameters})
    is_implied = entry.body_type != FILE and entry.method == ("POST" if entry.example else "GET")
    method = "" if is_implied else "-I " if entry.method == "HEAD" else f"-X {entry.method} "
    lines = [f"curl {method}{ADDRESS}{path}"]
    if needs_key:
        lines.append('-H "Authorization: Bearer $KEY"')
    if entry.example and entry.body_type == FILE:
        lines.append(f"-T {shlex.quote(entry.example['file'])}")
    elif entry.example and entry.body_type == FORM:
        lines += [f"-F {shlex.quote(f'{name}={value}')}" for name, value in entry.example.items()]
    elif entry.example:
        lines.append(f"-d {shlex.quote(json.dumps(entry.example))}")
    return " \\\n  ".join(lines)
