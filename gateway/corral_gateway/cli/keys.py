"""The `corral key` commands."""

import base64
import contextlib
import re
import secrets
import sys
import time
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from corral_gateway.config.settings import TTL_UNITS
from corral_pool.duration import parse_duration

if TYPE_CHECKING:
    from corral_pool.snapshot import Snapshot

_TIME = "%Y-%m-%dT%H:%M:%SZ"
_Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="The pool's namespace.")]

app = typer.Typer(no_args_is_help=True, help="Make and list API keys.")


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The Secret's name, and the caller's in metrics.")],
    namespace: _Namespace = None,
    admin: Annotated[bool, typer.Option("--admin", help="Let it manage models and read /status.")] = False,
    models: Annotated[
        list[str] | None, typer.Option(help="The models that it may use, as in 'chat,qwen3:*'; repeatable.")
    ] = None,
    priority: Annotated[int | None, typer.Option(help="Lower goes first.", show_default="0")] = None,
    max_concurrent: Annotated[
        int | None, typer.Option(help="Requests at once. The rest wait their turn.")
    ] = None,
    requests_per_minute: Annotated[int | None, typer.Option(help="Requests that run a model.")] = None,
    tokens_per_minute: Annotated[int | None, typer.Option(help="Prompts and answers together.")] = None,
    previous_key: Annotated[
        str | None, typer.Option(help="A key that goes on working beside the new one; - reads it from stdin.")
    ] = None,
    service_account: Annotated[
        str | None, typer.Option(help="Make no key, and limit this namespace/name or namespace/*.")
    ] = None,
    tokens_per_day: Annotated[int | None, typer.Option(help="Its budget for a day.")] = None,
    tokens_per_month: Annotated[int | None, typer.Option(help="Its budget for a calendar month.")] = None,
    expires: Annotated[
        str | None, typer.Option(help="Its last day in UTC, an RFC 3339 time, or a duration such as 90d.")
    ] = None,
    team: Annotated[str | None, typer.Option(help="The team whose usage and budget it shares.")] = None,
    user_header: Annotated[
        str | None, typer.Option(help="Trust it to name its people in this header, such as X-User.")
    ] = None,
    user_tokens_per_day: Annotated[int | None, typer.Option(help="Each person's budget for a day.")] = None,
    user_tokens_per_month: Annotated[
        int | None, typer.Option(help="Each person's budget for a calendar month.")
    ] = None,
) -> None:
    """Print a Secret for `kubectl apply -f -` or `>> keys.yaml`, and show its key on stderr."""
    key = f"corral-{secrets.token_urlsafe(32)}" if service_account is None else None
    fields = {
        "key": key,
        "previousKey": sys.stdin.read().strip() if previous_key == "-" else previous_key,
        "serviceAccount": service_account,
        "admin": "true" if admin else None,
        "models": ",".join(models) if models else None,
        "priority": priority,
        "maxConcurrent": max_concurrent,
        "requestsPerMinute": requests_per_minute,
        "tokensPerMinute": tokens_per_minute,
        "tokensPerDay": tokens_per_day,
        "tokensPerMonth": tokens_per_month,
        "expires": expires and _from_now(expires),
        "team": team,
        "userHeader": user_header,
        "userTokensPerDay": user_tokens_per_day,
        "userTokensPerMonth": user_tokens_per_month,
    }
    pool = _print_secret(name, namespace, fields, {"metadata.name": "NAME"})
    for end in (each.expires for each in (*pool.keys, *pool.grants) if each.expires is not None):
        verb = "expires" if end > time.time() else "has already expired,"
        typer.echo(f"{name} {verb} at {datetime.fromtimestamp(end, UTC):{_TIME}}", err=True)
    if key:
        typer.echo(f"The key of {name}: {key}", err=True)


@app.command("team")
def team_secret(
    team: Annotated[str, typer.Argument(help="The team, as its keys name it.")],
    namespace: _Namespace = None,
    name: Annotated[str | None, typer.Option(help="The Secret's name.", show_default="TEAM-budget")] = None,
    tokens_per_day: Annotated[int | None, typer.Option(help="For all its keys together.")] = None,
    tokens_per_month: Annotated[int | None, typer.Option(help="The same for a calendar month.")] = None,
) -> None:
    """Print the Secret that holds a team's budget. It has no key."""
    if tokens_per_day is None and tokens_per_month is None:
        typer.echo("a team's Secret needs --tokens-per-day or --tokens-per-month", err=True)
        raise typer.Exit(1)
    fields = {"team": team, "tokensPerDay": tokens_per_day, "tokensPerMonth": tokens_per_month}
    words = {"metadata.name": "--name", "data.team": "TEAM"}
    _print_secret(f"{team}-budget" if name is None else name, namespace, fields, words)


def _print_secret(
    name: str, namespace: str | None, fields: Mapping[str, object], words: Mapping[str, str]
) -> "Snapshot":
    """Prints a sound Secret, and returns it compiled. `words` name the fields that are not plain flags."""
    import yaml

    from corral_pool.compiler import compile_pool
    from corral_pool.resources import KEY_SECRET, SECRET_LABEL

    place = {} if namespace is None else {"namespace": namespace}
    secret: dict[str, Any] = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, **place, "labels": {SECRET_LABEL: KEY_SECRET}},
        # Not stringData: `kubectl apply` cannot remove an entry that was given there, such as previousKey.
        "data": {entry: _encoded(value) for entry, value in fields.items() if value is not None},
    }
    compiled = compile_pool([secret])
    if problems := [problem for verdict in compiled.verdicts for problem in verdict.problems]:
        for problem in problems:
            word = words.get(problem.field) or _flag(problem.field.removeprefix("data."))
            message = re.sub("serviceAccount|userHeader", lambda entry: _flag(entry[0]), problem.message)
            also = "; or a duration such as 90d or 12h" if word == "--expires" else ""
            typer.echo(f"{word}: {message}{also}", err=True)
        raise typer.Exit(1)
    # With the newline and `---` first, it can be appended to a file, even one whose last line has no end.
    typer.echo("\n---\n" + yaml.safe_dump(secret, sort_keys=False), nl=False)
    return compiled.snapshot


def _from_now(text: str) -> str:
    """The time at which a duration ends. Other text is left for the compiler to read or refuse."""
    if seconds := parse_duration(text, TTL_UNITS):
        with contextlib.suppress(OverflowError):
            return f"{datetime.now(UTC) + timedelta(seconds=seconds):{_TIME}}"
    return text


def _encoded(value: object) -> str:
    return base64.b64encode(str(value).encode(errors="surrogateescape")).decode()


def _flag(entry: str) -> str:
    return "--" + re.sub("(?=[A-Z])", "-", entry).lower()
