"""The `corral` command."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from corral_gateway.cli import keys
from corral_gateway.config.settings import CannotStart, Settings, read_token, read_ttl
from corral_gateway.limits import MIB

# Locals in a traceback would show keys.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _option(name: str, text: str, *short: str, **more: Any) -> Any:
    return typer.Option(
        f"--{name}", *short, envvar=f"CORRAL_{name.upper().replace('-', '_')}", help=text, **more
    )


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)


@app.callback()
def main() -> None:
    """Many Ollama servers as one."""


@app.command()
def serve(
    endpoint: Annotated[list[str] | None, _option("endpoint", "An Ollama server's URL; repeatable.")] = None,
    file: Annotated[
        list[Path] | None, _option("file", "A manifest file or folder; repeatable.", "-f")
    ] = None,
    host: Annotated[str, _option("host", "The address for clients.")] = Settings.host,
    port: Annotated[int, _option("port", "The port for clients.", min=0, max=65535)] = Settings.port,
    admin_host: Annotated[
        str, _option("admin-host", "The address for status and metrics.")
    ] = Settings.admin_host,
    admin_port: Annotated[
        int, _option("admin-port", "The port for status and metrics.", min=0, max=65535)
    ] = Settings.admin_port,
    config: Annotated[
        Path | None, _option("config", "A JSON file with api.auth_token.", show_default="./config.json")
    ] = None,
    allow_anonymous: Annotated[bool, _option("allow-anonymous", "Serve callers that have no key.")] = False,
    allow_host: Annotated[
        list[str] | None, _option("allow-host", "A reverse proxy's name; repeatable.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _option("allow-origin", "A browser app's URL; repeatable.")
    ] = None,
    allow_delete: Annotated[
        bool, _option("allow-delete", "Let admins delete a model from every server.")
    ] = False,
    max_context: Annotated[
        int | None,
        _option(
            "max-context",
            "The most tokens that a context grows to on the --endpoint servers.",
            min=1,
            max=2**31 - 1,
            show_default="the model's trained length",
        ),
    ] = None,
    truncate: Annotated[
        bool, _option("truncate", "Cut a prompt that cannot fit, for models with no route.")
    ] = False,
    ollama_version: Annotated[str | None, _option("ollama-version", "What /api/version says.")] = None,
    max_body_mib: Annotated[
        int, _option("max-body-mib", "The largest request body, in MiB.", min=1)
    ] = Settings.max_body_bytes // MIB,
    valkey: Annotated[
        str | None, _option("valkey", "Share slots and quotas with other gateways there.")
    ] = None,
    replicas: Annotated[
        int, _option("replicas", "How many gateways to assume until Valkey has answered.", min=1)
    ] = Settings.replicas,
    no_request_log: Annotated[bool, _option("no-request-log", "Print no line for each request.")] = False,
    seal_key_file: Annotated[
        Path | None, _option("seal-key-file", "Take the pool from an operator that has this key.")
    ] = None,
    snapshot_file: Annotated[
        Path | None, _option("snapshot-file", "The operator's stored snapshot, to start from.")
    ] = None,
    default_model: Annotated[
        str | None, _option("default-model", "For chats that name no model, if no route is the default.")
    ] = None,
    database: Annotated[
        str | None,
        _option(
            "database",
            "A sqlite:/// or postgresql:// URL for chats and usage.",
            show_default="your data folder",
        ),
    ] = None,
    session_ttl: Annotated[
        str | None, _option("session-ttl", "Delete chats unused for this long, such as 720h.")
    ] = None,
    no_sessions: Annotated[bool, _option("no-sessions", "Keep no chats, and remove their routes.")] = False,
    sessions_url: Annotated[
        str | None, _option("sessions-url", "Hand the chat routes to the gateway at this URL.")
    ] = None,
    timezone: Annotated[
        str, _option("timezone", "Where the days and months of usage and budgets begin.")
    ] = Settings.timezone,
    no_usage: Annotated[bool, _option("no-usage", "Keep no ledger, and refuse keys with a budget.")] = False,
    usage_url: Annotated[
        str | None,
        _option("usage-url", "Send usage to the gateway at this URL.", show_default="--sessions-url"),
    ] = None,
    forward_to: Annotated[
        str | None, _option("forward-to", "Only hand every request to the gateway at this URL.")
    ] = None,
    token_file: Annotated[
        Path | None, _option("token-file", "The credential for --forward-to, reread as it changes.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _option("tls-cert", "Serve clients over TLS with this PEM chain, reread as it changes.")
    ] = None,
    tls_key: Annotated[Path | None, _option("tls-key", "Its private key.")] = None,
    forward_ca: Annotated[
        Path | None,
        _option(
            "forward-ca",
            "The CA of --forward-to, --sessions-url or --usage-url.",
            show_default="the system's roots",
        ),
    ] = None,
    forward_tls_name: Annotated[
        str | None,
        _option("forward-tls-name", "The name in that gateway's certificate.", show_default="the URL's host"),
    ] = None,
    shutdown_delay: Annotated[
        float, _option("shutdown-delay", "Seconds to keep accepting after SIGTERM.")
    ] = Settings.shutdown_delay,
    shutdown_grace: Annotated[
        float, _option("shutdown-grace", "Seconds after that for open requests to finish.")
    ] = Settings.shutdown_grace,
) -> None:
    """Run a gateway. OLLAMA_AGENT_TOKEN adds an admin key."""
    if forward_to is None:
        from corral_gateway.app.serve import run
    else:
        from corral_gateway.sidecar import run

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.WARNING)
    logging.getLogger("corral_gateway").setLevel(logging.INFO)
    logging.getLogger("corral_pool").setLevel(logging.INFO)
    try:
        run(
            Settings(
                host=host,
                port=port,
                admin_host=admin_host,
                admin_port=admin_port,
                endpoints=tuple(endpoint or ()),
                files=tuple(file or ()),
                valkey=valkey,
                replicas=replicas,
                request_log=not no_request_log,
                seal_key_file=seal_key_file,
                snapshot_file=snapshot_file,
                token=os.environ.get("OLLAMA_AGENT_TOKEN", "").strip() or read_token(config),
                allow_anonymous=allow_anonymous,
                allow_hosts=tuple(allow_host or ()),
                allow_origins=tuple(allow_origin or ()),
                allow_delete=allow_delete,
                max_context=max_context,
                truncate=truncate,
                ollama_version=ollama_version,
                max_body_bytes=max_body_mib * MIB,
                default_model=default_model,
                database=database,
                session_ttl=read_ttl(session_ttl) if session_ttl else None,
                no_sessions=no_sessions,
                sessions_url=sessions_url,
                timezone=timezone,
                no_usage=no_usage,
                usage_url=usage_url,
                forward_to=forward_to,
                token_file=token_file,
                tls_cert=tls_cert,
                tls_key=tls_key,
                forward_ca=forward_ca,
                forward_tls_name=forward_tls_name,
                shutdown_delay=shutdown_delay,
                shutdown_grace=shutdown_grace,
            )
        )
    except CannotStart as error:
        _fail(str(error))


@app.command()
def check(
    file: Annotated[list[Path], _option("file", "A manifest file or folder; repeatable.", "-f")],
) -> None:
    """Check manifests as `corral serve -f` would read them."""
    from corral_pool.manifests import load_pool

    loaded = load_pool(file)
    if loaded.problems:
        _fail("\n".join(loaded.problems))
    pool = loaded.snapshot
    typer.echo(f"OK. Endpoints: {len(pool.endpoints)}, routes: {len(pool.routes)}, keys: {len(pool.keys)}")


_AdminUrl = Annotated[str, _option("admin-url", "The gateway's admin port.")]
_AdminKey = Annotated[str | None, _option("admin-key", "Needed whenever keys are on.")]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_ADMIN_URL = f"http://{Settings.admin_host}:{Settings.admin_port}"


@contextlib.contextmanager
def _asking_gateway() -> Iterator[None]:
    from corral_gateway.cli.admin_client import CannotRead

    try:
        yield
    except CannotRead as error:
        _fail(str(error))


@app.command()
def status(
    admin_url: _AdminUrl = _ADMIN_URL,
    admin_key: _AdminKey = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Refresh every 2 seconds.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, one line for each reading.")] = False,
    find: Annotated[
        str, typer.Option(help="List only the requests with this id, caller, person, model or status.")
    ] = "",
) -> None:
    """Show the pool's problems, servers, callers, and running and latest requests."""
    from corral_gateway.cli.status import run

    with _asking_gateway():
        run(admin_url, admin_key, find, watch=watch, as_json=as_json)


@app.command()
def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(
            help="Any of key, team, user, model, endpoint, day, as in user,day.", show_default="key"
        ),
    ] = None,
    since: Annotated[
        str, typer.Option(help="A date, an RFC 3339 time, or an age such as 7d.", show_default="30 days")
    ] = "",
    until: Annotated[str, typer.Option(help="The same. A date is included.", show_default="now")] = "",
    as_json: _Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    admin_url: _AdminUrl = _ADMIN_URL,
    admin_key: _AdminKey = None,
) -> None:
    """Show who used what, in the whole pool."""
    from corral_gateway.cli.usage import run

    if as_json and as_csv:
        _fail("--json and --csv exclude each other")
    query = {"by": ",".join(by or ["key"]), "from": since, "to": until}
    with _asking_gateway():
        run(admin_url, admin_key, query, as_json=as_json, as_csv=as_csv)


@keys.app.command("list")
def list_keys(as_json: _Json = False, admin_url: _AdminUrl = _ADMIN_URL, admin_key: _AdminKey = None) -> None:
    """Show a gateway's keys and teams, with their limits, budgets, last use and expiry."""
    from corral_gateway.cli.key_list import run

    with _asking_gateway():
        run(admin_url, admin_key, as_json=as_json)


app.add_typer(keys.app, name="key")

sessions_app = typer.Typer(no_args_is_help=True, help="Work on stored chats.")
app.add_typer(sessions_app, name="sessions")


@sessions_app.command()
def copy(
    source: Annotated[str, typer.Argument(metavar="FROM", help="An SQLite file or a postgresql:// URL.")],
    target: Annotated[str, typer.Argument(metavar="TO", help="The same; its tables are made if need be.")],
) -> None:
    """Add to TO the chats, turns and usage that only FROM has. It is safe to run again."""
    from corral_gateway.api.sessions.copy import copy_database
    from corral_gateway.errors import GatewayError

    try:
        copied = copy_database(source, target)
    except (CannotStart, GatewayError) as error:
        _fail(str(error))
    typer.echo(f"Chats copied: {copied.new}, continued: {copied.continued}, already there: {copied.present}")
    typer.echo(f"Requests added to the usage: {copied.requests}")
    if copied.left:
        _fail("\n".join(["Not copied:", *copied.left]))
