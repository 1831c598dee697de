"""A real Kubernetes API server with its etcd. No controllers run, so Pods are stored but never started."""

import json
import secrets
import ssl
from pathlib import Path
from typing import Any, Self

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.lab.processes import Process, answers, free_port, run, wait_for
from tests.lab.tools import ROOT, program


class ApiServer:
    """Enforces RBAC. `kubeconfig` is a cluster admin's. Keeps its port and its data across restarts."""

    def __init__(self, workdir: Path) -> None:
        port = free_port()
        self.url = f"https://127.0.0.1:{port}"
        self._home = workdir / f"kube-{port}"
        self._home.mkdir(mode=0o700, parents=True)
        self._certificate = self._home / "apiserver.crt"  # written by the server, with its own CA
        self._token = secrets.token_hex(16)
        self.kubeconfig = self._write_kubeconfig("admin", self._token, "default")

        self._etcd_url, peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        etcd = [
            program("etcd"),
            f"--data-dir={self._home / 'etcd'}",
            f"--listen-client-urls={self._etcd_url}",
            f"--advertise-client-urls={self._etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--experimental-watch-progress-notify-interval=1s",
        ]
        self._etcd = Process(etcd, self._home / "etcd.log")

        self.signing_key = self._home / "service-accounts.key"
        tokens, signing_key = self._home / "tokens.csv", self.signing_key
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        key = ec.generate_private_key(ec.SECP256R1())
        signing_key.write_bytes(
            key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
        )
        apiserver = [
            program("kube-apiserver"),
            f"--etcd-servers={self._etcd_url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            f"--cert-dir={self._home}",
            f"--token-auth-file={tokens}",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={signing_key}",
            f"--service-account-signing-key-file={signing_key}",
            "--endpoint-reconciler-type=none",  # it refuses a loopback address
            "--disable-admission-plugins=ServiceAccount",  # no controller makes the default account
            "--feature-gates=WatchList=false",  # etcd 3.4.16 is too old for it
        ]
        self._apiserver = Process(apiserver, self._home / "apiserver.log")

    def start(self) -> Self:
        try:
            self._etcd.start().wait_for(lambda: answers(f"{self._etcd_url}/health"), "etcd", 60)
            self._apiserver.start().wait_for(self._ready, "kube-apiserver", 180)
        except BaseException:
            self.stop()
            raise
        return self

    def stop(self) -> None:
        self._apiserver.kill()  # after SIGTERM it would wait a minute for open watches
        self._etcd.stop()

    def kubectl(self, *args: str | Path, input: str | None = None) -> str:
        """Returns the output. A failure raises `CommandError`, which has kubectl's message."""
        ours = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._home / 'cache'}"]
        return run([program("kubectl"), *ours, *args], input=input)

    def apply(self, namespace: str, *manifests: dict[str, Any]) -> None:
        items = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("apply", "-n", namespace, "-f", "-", input=json.dumps(items))

    def get(self, namespace: str, kind: str, name: str) -> dict[str, Any]:
        return json.loads(self.kubectl("get", "-n", namespace, kind, name, "-o", "json"))

    def install_crds(self) -> None:
        applied = self.kubectl("apply", "-f", ROOT / "crds", "-o", "name").split()
        names = {line.partition("/")[2] for line in applied if line.startswith("customresource")}
        # Discovery, which clients go by, can lag behind the Established condition.
        wait_for(lambda: names <= set(self.kubectl("api-resources", "-o", "name").split()), "the CRDs", 60)

    def kubeconfig_for(self, namespace: str, serviceaccount: str) -> Path:
        """A kubeconfig with the rights of a ServiceAccount that already exists."""
        token = self.kubectl("create", "token", "-n", namespace, serviceaccount, "--duration=24h").strip()
        return self._write_kubeconfig(f"{namespace}.{serviceaccount}", token, namespace)

    def _write_kubeconfig(self, user: str, token: str, namespace: str) -> Path:
        cluster = {"server": self.url, "certificate-authority": str(self._certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [
                {"name": "lab", "context": {"cluster": "lab", "user": user, "namespace": namespace}}
            ],
        }
        path = self._home / f"{user}.kubeconfig"
        path.write_text(json.dumps(config, indent=2))
        return path

    def _ready(self) -> bool:
        try:
            trust = ssl.create_default_context(cafile=self._certificate)
        except OSError:  # not written yet
            return False
        headers = {"Authorization": f"Bearer {self._token}"}
        paths = ("/readyz", "/api/v1/namespaces/default")
        return all(answers(self.url + path, verify=trust, headers=headers) for path in paths)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
