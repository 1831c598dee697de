"""The `corral-operator` command."""

import asyncio
import json
import logging
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import httpx2
import typer

from corral_operator.settings import Settings
from corral_operator.sidecar_settings import (
    CERTIFICATE_SECRET,
    DEFAULT_RESOURCES,
    SidecarSettings,
    read_ca,
    read_resources,
)
from corral_pool.certificates import HOST_NAME
from corral_pool.reloading import Reloader

_DNS_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")

# Locals in a traceback could hold keys.
app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _dns_label(value: str) -> str:
    if not _DNS_LABEL.fullmatch(value):
        raise typer.BadParameter("use at most 63 lower-case letters, digits and inner '-'")
    return value


def _admin_url(value: str) -> str:
    try:
        url = httpx2.URL(value)
        usable = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535
    except httpx2.InvalidURL:
        usable = False
    if not usable or url.userinfo or "?" in value or "#" in value:
        raise typer.BadParameter(
            "write the admin URL, such as http://gateway:2331, with no credentials or query",
            param_hint="'--gateway'",
        )
    return value.rstrip("/")


def _option(name: str, text: str, **more: Any) -> Any:
    envvar = f"CORRAL_OPERATOR_{name.upper().replace('-', '_')}"
    return typer.Option(f"--{name}", envvar=envvar, help=text, **more)


def _resources(text: str) -> dict[str, Any]:
    try:
        return read_resources(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--sidecar-resources'") from None


def _ca(path: Path) -> Reloader[str]:
    try:
        return Reloader("--sidecar-ca-file", read_ca, path)
    except (OSError, ValueError) as error:
        raise typer.BadParameter(str(error), param_hint="'--sidecar-ca-file'") from None


def _host_name(value: str | None) -> str | None:
    if value and not re.fullmatch(HOST_NAME, value):
        raise typer.BadParameter("write a name with no scheme or port, such as llm.example.com")
    return value


@app.command()
def main(
    namespace: Annotated[
        str,
        _option("namespace", "The namespace whose resources make the pool.", callback=_dns_label),
    ],
    gateway: Annotated[
        list[str] | None,
        _option("gateway", "Admin URL of a gateway that is not a Pod. Repeat it for more.", metavar="URL"),
    ] = None,
    kubeconfig: Annotated[
        Path | None,
        _option(
            "kubeconfig",
            "Needed outside a Pod: $KUBECONFIG and ~/.kube/config are never read.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    name: Annotated[
        str,
        _option(
            "name", "Prefix of the Secrets and the ConfigMap that the operator creates.", callback=_dns_label
        ),
    ] = "corral",
    service_namespace: Annotated[
        list[str] | None,
        _option(
            "service-namespace",
            "Another namespace whose Services endpoints may name. Repeat it for more.",
            metavar="NAMESPACE",
            callback=lambda names: [_dns_label(name) for name in names or ()],
        ),
    ] = None,
    metrics_host: Annotated[
        str,
        _option("metrics-host", "Address of /metrics, /livez and /readyz. Empty: all, IPv4 and IPv6."),
    ] = "127.0.0.1",
    metrics_port: Annotated[int, _option("metrics-port", "Their port.", min=1, max=65535)] = 2332,
    sidecar_namespace: Annotated[
        list[str] | None,
        _option(
            "sidecar-namespace", "A namespace whose Pods may have the sidecar; repeatable. None: no webhook."
        ),
    ] = None,
    sidecar_image: Annotated[str, _option("sidecar-image", "The sidecar's image.")] = "",
    sidecar_pull_policy: Annotated[
        Literal["Always", "IfNotPresent", "Never"], _option("sidecar-pull-policy", "Its imagePullPolicy.")
    ] = "IfNotPresent",
    sidecar_pull_secret: Annotated[
        list[str] | None, _option("sidecar-pull-secret", "A pull Secret in the Pod's namespace; repeatable.")
    ] = None,
    sidecar_resources: Annotated[
        str | None,
        _option(
            "sidecar-resources",
            "Its requests and limits.",
            metavar="JSON",
            show_default=json.dumps(DEFAULT_RESOURCES),
        ),
    ] = None,
    sidecar_tls: Annotated[bool, _option("sidecar-tls", "Sidecars call the pool over TLS.")] = False,
    sidecar_ca_file: Annotated[
        Path | None,
        _option("sidecar-ca-file", "The CA they trust. Implies TLS.", show_default="the system's roots"),
    ] = None,
    sidecar_tls_name: Annotated[
        str | None,
        _option(
            "sidecar-tls-name",
            "The name in the pool's certificate. Implies TLS.",
            show_default="corral.NAMESPACE.svc",
            callback=_host_name,
        ),
    ] = None,
    valkey_secret: Annotated[
        str | None,
        _option(
            "valkey-secret",
            "Keep a password for Valkey in this Secret.",
            callback=lambda name: name if name is None else _dns_label(name),
        ),
    ] = None,
    no_usage: Annotated[
        bool, _option("no-usage", "The gateways keep no ledger: warn of each Secret that has a budget.")
    ] = False,
    webhook_port: Annotated[
        int, _option("webhook-port", "The webhook's port, on --metrics-host.", min=1, max=65535)
    ] = 2333,
    webhook_configuration: Annotated[
        str | None,
        _option(
            "webhook-configuration",
            "The mutating and the validating webhook configuration whose caBundle to keep.",
            show_default="corral-NAMESPACE",
        ),
    ] = None,
    leader_elect: Annotated[
        bool,
        typer.Option(
            "--leader-elect/--no-leader-elect",
            envvar="CORRAL_OPERATOR_LEADER_ELECT",
            help="Reconcile only while holding the Lease. Without it, no other operator may run.",
        ),
    ] = True,
) -> None:
    """Keep a namespace's gateways in step with its OllamaEndpoints, ModelRoutes and keys."""
    urls = tuple(_admin_url(url) for url in gateway or ())
    sidecar = None
    if sidecar_namespace:
        if not sidecar_image.strip():
            raise typer.BadParameter("--sidecar-namespace needs it", param_hint="'--sidecar-image'")
        sidecar = SidecarSettings(
            pool=namespace,
            namespaces=tuple(sorted({_dns_label(each) for each in sidecar_namespace})),
            image=sidecar_image.strip(),
            pull_policy=sidecar_pull_policy,
            pull_secrets=tuple(dict.fromkeys(sidecar_pull_secret or ())),
            resources=None if sidecar_resources is None else _resources(sidecar_resources),
            webhook_port=webhook_port,
            webhook_configuration=webhook_configuration or f"corral-{namespace}",
            tls=bool(sidecar_tls or sidecar_ca_file or sidecar_tls_name),
            tls_name=sidecar_tls_name,
            ca=_ca(sidecar_ca_file) if sidecar_ca_file else None,
        )
    elif sidecar_tls or sidecar_ca_file or sidecar_tls_name:
        raise typer.BadParameter("the sidecar's TLS flags need it", param_hint="'--sidecar-namespace'")
    settings = Settings(
        namespace=namespace,
        name=name,
        gateway_urls=urls,
        kubeconfig=kubeconfig,
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        service_namespaces=tuple(dict.fromkeys(service_namespace or ())),
        sidecar=sidecar,
        leader_elect=leader_elect,
        valkey_secret=valkey_secret,
        has_ledger=not no_usage,
    )
    if valkey_secret in (settings.snapshot_secret, settings.first_key_secret, CERTIFICATE_SECRET):
        raise typer.BadParameter("the operator has another use for that name", param_hint="'--valkey-secret'")

    # The Kubernetes client is slow to import, and --help should not wait for it.
    from corral_operator.kube import CredentialsError
    from corral_operator.manager import run_operator

    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("corral_operator").setLevel(logging.INFO)
    logging.getLogger("corral_pool").setLevel(logging.INFO)
    try:
        asyncio.run(run_operator(settings))
    except (CredentialsError, OSError) as error:
        typer.echo(f"corral-operator: {error}", err=True)
        raise typer.Exit(1) from None
