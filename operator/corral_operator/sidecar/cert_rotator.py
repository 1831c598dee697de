"""Keeps the certificate's Secret, the caBundle and this replica's TLS context in step.

Every replica does this, with or without the Lease. Each write names the version that it replaces.
"""

import asyncio
import base64
import logging
import ssl
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from corral_operator.kube import SECRETS, Kube, KubeError, Manifest, secret_entries, with_entries
from corral_operator.settings import MANAGED_LABELS
from corral_operator.sidecar.certificates import Certificate, Rotation, issue, valid_certificate
from corral_operator.sidecar_settings import CERTIFICATE_SECRET, WEBHOOK_SERVICE, SidecarSettings

_API = "/apis/admissionregistration.k8s.io/v1"
_CHECK_SECONDS = 1.0  # labelled Pods are refused for as long as a caBundle stays wiped
_VALIDATING_SECONDS = 10.0  # no Pod is refused while that webhook fails

logger = logging.getLogger(__name__)


class CertRotator:
    """Issues and renews the webhook's certificate, and serves it through `tls`."""

    def __init__(self, kube: Kube, settings: SidecarSettings) -> None:
        self._kube = kube
        self._mutating = f"{_API}/mutatingwebhookconfigurations/{settings.webhook_configuration}"
        self._validating = f"{_API}/validatingwebhookconfigurations/{settings.webhook_configuration}"
        self._service_host = f"{WEBHOOK_SERVICE}.{settings.pool}.svc"
        self._rotation = Rotation()
        self._validated: tuple[str, Certificate] | None = None  # as of the last check of that webhook
        self._validated_at = 0.0
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)

    async def run(self, ready: asyncio.Event) -> None:
        last_error = ""
        while True:
            try:
                await self._check()
                last_error = ""
            except KubeError as error:
                # 409: the other replica was first.
                if error.status != 409 and str(error) != last_error:
                    last_error = str(error)
                    logger.error("Cannot keep the webhook's certificate: %s", error)
            if self._rotation.served:
                ready.set()
            await asyncio.sleep(_CHECK_SECONDS)

    async def _check(self) -> None:
        configuration = await self._kube.request("GET", self._mutating)
        clients = _clients(configuration)
        url_hosts = {urlsplit(client["url"]).hostname or "" for client in clients if "url" in client}
        stored = await self._stored({self._service_host, *url_hosts})

        await self._keep_bundles(self._mutating, configuration, stored)
        if self._rotation.trusted(stored, time.monotonic()):
            self._serve(stored)
        # This one comes last, since Pods get their sidecar without it.
        await self._check_validating(configuration["metadata"]["resourceVersion"], stored)

    async def _check_validating(self, mutating_version: str, stored: Certificate) -> None:
        """Checks it when the mutating configuration or the certificate changes, and on a slower timer."""
        state, now = (mutating_version, stored), time.monotonic()
        if state != self._validated or now - self._validated_at >= _VALIDATING_SECONDS:
            configuration = await self._kube.request("GET", self._validating)
            await self._keep_bundles(self._validating, configuration, stored)
            self._validated, self._validated_at = state, now

    async def _keep_bundles(self, path: str, configuration: Manifest, stored: Certificate) -> None:
        if self._update_bundles(_clients(configuration), stored):
            version = {"resourceVersion": configuration["metadata"]["resourceVersion"]}
            patch = {"metadata": version, "webhooks": configuration["webhooks"]}
            await self._kube.request("PATCH", path, body=patch)
            logger.info("Set the caBundle of the %s", configuration["kind"])

    async def _stored(self, hosts: set[str]) -> Certificate:
        secret = await self._kube.get(SECRETS, CERTIFICATE_SECRET) or {
            "metadata": {"name": CERTIFICATE_SECRET, "labels": MANAGED_LABELS},
            "type": "kubernetes.io/tls",
        }
        now = datetime.now(UTC)
        if certificate := valid_certificate(secret_entries(secret), hosts, now):
            return certificate
        certificate = issue(hosts, now)
        await self._kube.save(SECRETS, with_entries(secret, certificate.files()))
        logger.info("Stored a new certificate in Secret %s", CERTIFICATE_SECRET)
        return certificate

    def _update_bundles(self, clients: list[Manifest], stored: Certificate) -> bool:
        changed = False
        for client in clients:
            present = base64.b64decode(client.get("caBundle", ""))
            wanted = self._rotation.bundle(stored, present, time.monotonic())
            client["caBundle"] = base64.b64encode(wanted).decode()
            changed |= wanted != present
        return changed

    def _serve(self, certificate: Certificate) -> None:
        with tempfile.TemporaryDirectory() as folder:  # ssl reads keys from files only
            chain = Path(folder, "chain.pem")
            chain.write_bytes(certificate.leaf + certificate.key)
            self.tls.load_cert_chain(chain)
        self._rotation.served = certificate
        logger.info("The webhook serves the stored certificate")


def _clients(configuration: Manifest) -> list[Manifest]:
    return [webhook["clientConfig"] for webhook in configuration.get("webhooks", [])]
