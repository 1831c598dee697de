"""Ollama Herd: a router, and an agent beside each server. It advertises itself by mDNS."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import httpx

from benchmarks.common import packages
from benchmarks.common.namespace import require_loopback_only
from tests.lab.ollama import Ollama
from tests.lab.processes import Process, answers, free_port

# It would otherwise report to its makers, pull models, and answer with another model than the one asked for.
_OFF = ("FLEET_TELEMETRY", "FLEET_NODE_TELEMETRY", "FLEET_AUTO_PULL", "FLEET_VRAM_FALLBACK")


class _Program(Process):
    def __init__(self, name: str, home: Path, *args: str, env: Mapping[str, str] | None = None) -> None:
        settings = {**(env or {}), **dict.fromkeys(_OFF, "false"), "HOME": str(home)}
        program = packages.command("herd").with_name(name)
        super().__init__([program, *args], home / f"{name}.log", settings, cwd=home)

    def start(self, timeout: float = 120) -> Self:
        require_loopback_only()
        return super().start(timeout)


class _Router(_Program):
    def __init__(self, workdir: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        super().__init__("herd", workdir / f"herd-{port}", "--host", "127.0.0.1", "--port", str(port))

    def ready(self) -> bool:
        return answers(f"{self.url}/fleet/status")

    def nodes_online(self) -> int:
        return httpx.get(f"{self.url}/fleet/status", trust_env=False).json()["fleet"]["nodes_online"]


@contextmanager
def herd(workdir: Path, servers: Sequence[Ollama]) -> Iterator[str]:
    """The router's URL, once every server has joined."""
    require_loopback_only()
    with ExitStack() as stack:
        router = stack.enter_context(_Router(workdir))
        for server in servers:
            name = f"node-{server.port}"
            flags = "--node-id", name, "--ollama-host", server.url, "--router-url", router.url
            # An agent reads its server's slots and room from Ollama's variables in its own environment.
            stack.enter_context(_Program("herd-node", workdir / name, *flags, env=server.env))
        router.wait_for(lambda: router.nodes_online() == len(servers), "Herd's nodes to join", 120)
        yield router.url
