"""The `corral-operator` command."""

import asyncio
import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import httpx
import typer

from corral_operator.settings import Settings

_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")

# Locals in a traceback could hold keys.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _dns_label(value: str) -> str:
    if not _DNS_LABEL.fullmatch(value):
        raise typer.BadParameter("use at most 63 lower-case letters, digits and inner '-'")
    return value


def _admin_url(value: str) -> str:
    try:
        url = httpx.URL(value)
        usable = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535
    except httpx.InvalidURL:
        usable = False
    if not usable or url.userinfo or "?" in value or "#" in value:
        raise typer.BadParameter(
            "write the admin URL, such as http://gateway:2331, with no credentials or query",
            param_hint="'--gateway'",
        )
    return value.rstrip("/")


@app.command()
def main(
    namespace: Annotated[
        str,
        typer.Option(
            envvar="CORRAL_OPERATOR_NAMESPACE",
            callback=_dns_label,
            help="The namespace whose resources make the pool.",
        ),
    ],
    gateway: Annotated[
        list[str] | None,
        typer.Option(
            envvar="CORRAL_OPERATOR_GATEWAY",
            metavar="URL",
            help="Admin URL of a gateway that is not a Pod. Repeat it for more.",
        ),
    ] = None,
    kubeconfig: Annotated[
        Path | None,
        typer.Option(
            envvar="CORRAL_OPERATOR_KUBECONFIG",
            exists=True,
            dir_okay=False,
            help="Needed outside a Pod: $KUBECONFIG and ~/.kube/config are never read.",
        ),
    ] = None,
    name: Annotated[
        str,
        typer.Option(
            envvar="CORRAL_OPERATOR_NAME",
            callback=_dns_label,
            help="Prefix of the Secrets and the ConfigMap that the operator creates.",
        ),
    ] = "corral",
    service_namespace: Annotated[
        list[str] | None,
        typer.Option(
            envvar="CORRAL_OPERATOR_SERVICE_NAMESPACE",
            metavar="NAMESPACE",
            callback=lambda names: [_dns_label(name) for name in names or ()],
            help="Another namespace whose Services endpoints may name. Repeat it for more.",
        ),
    ] = None,
    metrics_host: Annotated[
        str,
        typer.Option(envvar="CORRAL_OPERATOR_METRICS_HOST", help="Address of /metrics, /livez and /readyz."),
    ] = "127.0.0.1",
    metrics_port: Annotated[
        int, typer.Option(envvar="CORRAL_OPERATOR_METRICS_PORT", min=1, max=65535, help="Their port.")
    ] = 2332,
) -> None:
    """Keep a namespace's gateways in step with its OllamaEndpoints, ModelRoutes and keys."""
    urls = tuple(_admin_url(url) for url in gateway or ())
    settings = Settings(namespace, name, urls, kubeconfig, metrics_host, metrics_port)
    settings = replace(settings, service_namespaces=tuple(dict.fromkeys(service_namespace or ())))

    # The Kubernetes client is slow to import, and --help should not wait for it.
    from corral_operator.kube import CredentialsError
    from corral_operator.running import run_operator

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("corral_operator").setLevel(logging.INFO)
    try:
        asyncio.run(run_operator(settings))
    except (CredentialsError, OSError) as error:
        typer.echo(f"corral-operator: {error}", err=True)
        raise typer.Exit(1) from None
