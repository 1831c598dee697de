"""A status, laid out for a terminal. Pure."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from corral_gateway.api.admin.schemas import (
    ModelGap,
    RequestStatus,
    ResumeStatus,
    RunningStatus,
    ServerStatus,
    Slots,
    Status,
)
from corral_gateway.api.text import escape_controls

_BLOCKS = "▁▂▃▄▅▆▇█"
_STYLES = {"up": "green", "degraded": "bold yellow", "down": "bold red"}
_MOST_ROWS = 10
_MOST_MODELS = 4
_WIDE = 150  # columns that a request needs to fit on one line
_NARROW = 72  # below this, a request's times go under each other
# In a narrow terminal the other columns give way, so no number or id is cut.
_UNBROKEN = {"Tokens", "Requests", "Waiting", "Limit", "Longest wait", "Servers up", "Id", "Ended, id", "Age"}
_UNBROKEN |= {"Wait", "Load", "Prompt", "Output", "Total", "Times"}


def view(status: Status, width: int) -> RenderableType:
    plots = status.plots
    states = Counter(server.state for server in status.servers)
    return Group(
        _text(f"{status.coverage}; asked {status.replica}", "dim" if status.whole_pool else "bold yellow"),
        *([_text(f"! {text}", "bold red") for text in status.problems] or [_text("No problems", "green")]),
        "",
        _text(f"Output tokens a second, up to {max(plots.tokens_per_second):,.0f}", "bold"),
        _sparkline(plots.tokens_per_second),
        _text(f"Mean time to first token, up to {_duration(_peak(plots.mean_first_token_ms))}", "bold"),
        _sparkline(plots.mean_first_token_ms),
        _table(
            "Callers, last 5 minutes",
            ["Caller", "Tokens", "Requests", "Waiting"],
            ([c.name, f"{c.tokens:,}", f"{c.requests:,}", c.waiting] for c in status.callers[:_MOST_ROWS]),
        ),
        _requests("Slow requests, last 5 minutes", status.slowest, width),
        _table(
            "Queues",
            ["Queue", "Waiting", "Limit", "Longest wait"],
            ([q.name, q.waiting, q.limit, _duration(q.longest_wait_ms)] for q in status.queues),
        ),
        _table(
            "Servers" + "".join(f", {count} {state}" for state, count in states.items()),
            ["Server", "State", "Models that fit", "Loaded models, with busy and total slots"],
            map(_server, status.servers),
        ),
        *([_gaps(status.gaps)] if status.gaps else []),
        _table(
            "Routes",
            ["Route", "Servers up", "Missing models"],
            ([route.name, route.servers, ", ".join(route.missing)] for route in status.routes),
        ),
        _table(
            f"Running requests, {status.running_count:,}",
            ["Id", "Caller, model", "Doing", "Age"],
            map(_running, status.running[:_MOST_ROWS]),
        ),
        _requests("Latest requests", status.latest[:_MOST_ROWS], width),
    )


def _text(value: object, style: str = "") -> Text:
    """Wraps a value as Text, since Rich would read markup in a plain string."""
    return value if isinstance(value, Text) else Text(escape_controls(str(value)), style)


def _table(title: str, names: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    table = Table(box=None, header_style="dim", pad_edge=False, collapse_padding=True)
    for name in names:
        table.add_column(name, overflow="fold", no_wrap=name in _UNBROKEN)
    for row in rows:
        table.add_row(*map(_text, row))
    return Group("", _text(title, "bold"), table if table.rows else _text("None", "dim"))


def _server(server: ServerStatus) -> list[object]:
    notes = [*map(_model, server.slots[:_MOST_MODELS])]
    if server.same_as:
        notes.append(f"the same server as {server.same_as}")
    if len(server.slots) > _MOST_MODELS:
        notes.append(f"and {len(server.slots) - _MOST_MODELS} more")
    return [
        f"{server.endpoint}/{server.name}",
        _text(server.state, _STYLES.get(server.state, "")),
        f"{server.models_fit} {server.models_fit_source}" if server.models_fit else "-",
        Text("\n").join(map(_text, filter(None, [server.problem, server.degraded, *notes]))),
    ]


def _gaps(gaps: Sequence[ModelGap]) -> RenderableType:
    return Group(
        _table(
            "Models that some servers lack",
            ["Model", "Missing on", "To mend it, as an admin"],
            ([gap.model, ", ".join(gap.servers), gap.command] for gap in gaps),
        ),
        _text("For a model that is in no registry, repeat its ollama create", "dim"),
    )


def _model(slots: Slots) -> str:
    text = f"{slots.model} {slots.busy}/{slots.total}"
    if slots.total_source:
        text += f" {slots.total_source}"
    if slots.loading:
        text += ", loading"
    if slots.slowdown is not None and slots.prompts_kept is not None:
        text += f"; learned: slowdown {slots.slowdown:.0%}, prompts kept {slots.prompts_kept}"
    return text


def _requests(title: str, requests: Iterable[RequestStatus], width: int) -> RenderableType:
    def cell(*parts: str) -> Text:
        return Text(" " if width >= _WIDE else "\n").join(map(_text, filter(None, parts)))

    def place(r: RequestStatus) -> Text:
        lines = [cell(f"{r.endpoint}/{r.server}" if r.endpoint else "-", r.reason)]
        if cause := r.refusal or r.error:
            lines.append(_text(cause.replace("_", " "), "red"))
        if r.server_ms is not None and r.prompt_ms is None and r.output_ms is None:
            lines.append(_text(f"on server {_duration(r.server_ms)}"))
        return Text("\n").join([*lines, *map(_resume, r.resumes)])

    def times(r: RequestStatus) -> Sequence[object]:
        spent = [*map(_duration, (r.wait_ms, r.load_ms, r.prompt_ms, r.output_ms, r.total_ms))]
        return spent if width >= _NARROW else [cell(*map("{} {}".format, parts, spent))]

    parts = ["Wait", "Load", "Prompt", "Output", "Total"]
    names = ["Ended, id", "Caller, model", "Server, reason", *(parts if width >= _NARROW else ["Times"])]
    rows = (
        [
            cell(f"{time.strftime('%H:%M:%S', time.localtime(r.time))} {r.status}", r.id),
            cell(_caller(r), r.model or r.unknown_model),
            place(r),
            *times(r),
        ]
        for r in requests
    )
    return _table(title, names, rows)


def _running(request: RunningStatus) -> list[object]:
    doing = f"{request.phase} on {request.server}" if request.server else request.phase
    return [request.id, f"{_caller(request)} {request.model}", doing, _duration(request.age_ms)]


def _caller(request: RequestStatus | RunningStatus) -> str:
    return f"{request.caller} for {request.user}" if request.user else request.caller


def _resume(resume: ResumeStatus) -> Text:
    if not resume.target:
        why = resume.why_not or resume.outcome.replace("_", " ")
        return _text(f"stopped on {resume.source}, not resumed: {why}", "red")
    return _text(
        f"{resume.outcome} from {resume.source} on {resume.target} after {_duration(resume.pause_ms)}"
    )


def _duration(ms: float | None) -> str:
    if ms is None:
        return "-"
    return f"{ms:.0f}ms" if ms < 1000 else f"{ms / 1000:.1f}s"


def _peak(values: Sequence[float | None]) -> float:
    return max(value or 0 for value in values)


def _sparkline(values: Sequence[float | None]) -> Text:
    scale = (len(_BLOCKS) - 1) / (_peak(values) or 1)
    return Text("".join("·" if value is None else _BLOCKS[round(value * scale)] for value in values), "cyan")
