"""Asks a gateway who used what, and prints it."""

import json
import sys
from collections.abc import Iterator, Mapping
from datetime import datetime

import msgspec

from corral_gateway.api.text import escape_controls
from corral_gateway.api.usage.schemas import Usage
from corral_gateway.cli.admin_client import LEDGER_SECONDS, connect, read
from corral_gateway.cli.columns import Cell, lay_out, terminal_width
from corral_gateway.usage.records import COUNTS


def run(url: str, key: str | None, query: Mapping[str, str], *, as_json: bool, as_csv: bool) -> None:
    with connect(url, key, LEDGER_SECONDS) as http:
        if as_csv:
            sys.stdout.buffer.write(read(http, "usage", _checked_csv, {**query, "format": "csv"}))
            return
        usage = read(http, "usage", msgspec.json.Decoder(Usage).decode, query)
    # As ASCII, JSON has its control characters escaped.
    print(json.dumps(msgspec.to_builtins(usage)) if as_json else "\n".join(view(usage, terminal_width())))


def view(usage: Usage, width: int) -> Iterator[str]:
    yield f"From {short_time(usage.start)} to {short_time(usage.end)}, {escape_controls(usage.timezone)}"
    yield ""
    if usage.rows:
        names = [name.replace("_", " ").capitalize() for name in (*usage.by, *COUNTS, "tokens")]
        yield from lay_out(names, _rows(usage), width)
    else:
        yield "No usage"
    if usage.unused_models:
        yield ""
        yield from lay_out(["Unused models"], [[model] for model in usage.unused_models], width)


def short_time(time: str) -> str:
    return f"{datetime.fromisoformat(time):%Y-%m-%d %H:%M}"


def _rows(usage: Usage) -> list[list[Cell]]:
    """Days in order, and otherwise the most tokens first. Several rows are followed by their total."""
    found = sorted(usage.rows, key=lambda row: (row.get("day", ""), -_tokens(row)))
    if len(found) > 1:
        totals = {count: sum(int(row[count]) for row in found) for count in COUNTS}
        found.append({**dict.fromkeys(usage.by, " "), usage.by[0]: "Total", **totals})
    return [[*(row[name] for name in (*usage.by, *COUNTS)), _tokens(row)] for row in found]


def _tokens(row: Mapping[str, str | int]) -> int:
    return int(row["prompt_tokens"]) + int(row["completion_tokens"])


def _checked_csv(reply: bytes) -> bytes:
    if not reply.partition(b"\r\n")[0].endswith(",".join(COUNTS).encode()):
        raise ValueError("not the CSV of usage")
    return reply
