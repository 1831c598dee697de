"""The `corral key` commands."""

import base64
import re
import secrets
import sys
from typing import Annotated, Any

import typer

app = typer.Typer(no_args_is_help=True, help="Make and list API keys.")


@app.command()
def create(
    name: Annotated[str, typer.Argument(help="The Secret's name, and the caller's in metrics.")],
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="The pool's namespace.")] = None,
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
) -> None:
    """Print a Secret for `kubectl apply -f -` or `>> keys.yaml`, and show its key on stderr."""
    import yaml

    from corral_pool.compiler import compile_pool
    from corral_pool.resources import KEY_SECRET, SECRET_LABEL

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
    }
    place = {} if namespace is None else {"namespace": namespace}
    secret: dict[str, Any] = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name, **place, "labels": {SECRET_LABEL: KEY_SECRET}},
        # Not stringData: `kubectl apply` cannot remove an entry that was given there, such as previousKey.
        "data": {entry: _encoded(value) for entry, value in fields.items() if value is not None},
    }
    if problems := [problem for verdict in compile_pool([secret]).verdicts for problem in verdict.problems]:
        for problem in problems:
            typer.echo(f"{_flag(problem.field)}: {problem.message}", err=True)
        raise typer.Exit(1)
    # With the newline and `---` first, it can be appended to a file, even one whose last line has no end.
    typer.echo("\n---\n" + yaml.safe_dump(secret, sort_keys=False), nl=False)
    if key:
        typer.echo(f"The key of {name}: {key}", err=True)


def _encoded(value: object) -> str:
    return base64.b64encode(str(value).encode(errors="surrogateescape")).decode()


def _flag(field: str) -> str:
    section, _, entry = field.partition(".")
    return "--" + re.sub("(?=[A-Z])", "-", entry).lower() if section == "data" else "NAME"
