"""Corral's own commands, run as a user runs them. `start()` or `with` starts one."""

import sys
from collections.abc import Mapping
from pathlib import Path
from subprocess import Popen

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.forking import Fork
from tests.lab.processes import Process, answers, environment, free_port

COMMANDS = Path(sys.executable).parent


class _Scraped(Process):
    admin_url: str

    def metrics(self) -> str:
        # This is plain HTTP, so `verify` only saves loading the CA bundle.
        return (
            httpx.get(f"{self.admin_url}/metrics", trust_env=False, verify=False, timeout=60)
            .raise_for_status()
            .text
        )

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the samples that have this name and these labels; 0 if there are none."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.metrics())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


class Gateway(_Scraped):
    """`corral serve`. Starting waits until it is ready or, under an operator, only until it is live."""

    may_fork = False  # tests/tiers.py sets it

    def __init__(
        self,
        workdir: Path,
        *args: str | Path,
        env: Mapping[str, str] | None = None,
        port: int | None = None,
        admin_port: int | None = None,
        command: Path = COMMANDS / "corral",
    ) -> None:
        self.port, self.admin_port = port or free_port(), admin_port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.admin_url = f"http://127.0.0.1:{self.admin_port}"
        super().__init__(
            [command, "serve", "--port", str(self.port), "--admin-port", str(self.admin_port), *args],
            workdir / f"gateway-{self.port}.log",
            {"XDG_DATA_HOME": str(workdir.resolve() / "data"), **(env or {})},
            cwd=workdir,
        )

    def ready(self) -> bool:
        under_operator = "--seal-key-file" in self.command or "CORRAL_SEAL_KEY_FILE" in self.env
        return answers(self.admin_url + ("/livez" if under_operator else "/readyz"))

    def _spawn(self, group: int) -> Popen[bytes] | Fork:
        # A fork has missed the interpreter's start, and with it these settings.
        own_interpreter = any(name.startswith(("PYTHON", "LD_", "MALLOC_", "LC_")) for name in self.env)
        if self.may_fork and self.command[0] == str(COMMANDS / "corral") and not own_interpreter:
            return Fork(self.command, self.log_file, environment(self.env), self.cwd, group)
        return super()._spawn(group)


class Sidecar(Process):
    """`corral serve --forward-to`. Starting waits until it listens."""

    def __init__(
        self,
        workdir: Path,
        to: str,
        *args: str | Path,
        env: Mapping[str, str] | None = None,
        command: Path = COMMANDS / "corral",
    ) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        serve = [command, "serve", "--port", str(self.port), "--forward-to", to]
        super().__init__([*serve, *args], workdir / f"sidecar-{self.port}.log", env, cwd=workdir)

    def ready(self) -> bool:
        return "Forwarding " in self.log()


class Operator(_Scraped):
    """`corral-operator`. Starting waits until it is live."""

    def __init__(
        self,
        workdir: Path,
        kubeconfig: Path,
        namespace: str,
        *args: str | Path,
        env: Mapping[str, str] | None = None,
    ) -> None:
        port = free_port()
        self.admin_url = f"http://127.0.0.1:{port}"
        cluster = ["--kubeconfig", kubeconfig, "--namespace", namespace]
        metrics = ["--metrics-host", "127.0.0.1", "--metrics-port", str(port)]
        super().__init__(
            [COMMANDS / "corral-operator", *cluster, *metrics, *args],
            workdir / f"operator-{port}.log",
            env,
            cwd=workdir,
        )

    def ready(self) -> bool:
        return answers(f"{self.admin_url}/livez")
