"""Real Ollama servers, and Corral in front of them."""

from collections.abc import Sequence
from pathlib import Path

import httpx
import psutil

from tests.lab.corral import Gateway
from tests.lab.processes import Process, wait_for


def plain_corral(workdir: Path, servers: Sequence[str], *flags: str) -> Gateway:
    """A gateway that is told the servers' URLs and nothing else about them."""
    return Gateway(workdir, *(f"--endpoint={url}" for url in servers), *flags)


def sharing(gateways: Sequence[Gateway]) -> Sequence[Gateway]:
    """The same gateways, once each has joined its Valkey."""
    wait_for(lambda: all(gateway.metric("corral_valkey_up") for gateway in gateways), "Valkey to be joined")
    return gateways


def process_tree(process: Process) -> list[psutil.Process]:
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def load(url: str, model: str) -> None:
    httpx.post(f"{url}/api/generate", json={"model": model}, timeout=120, trust_env=False).raise_for_status()


def unload_all(url: str) -> None:
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        for model in client.get("/api/ps").json()["models"]:
            client.post("/api/generate", json={"model": model["name"], "keep_alive": 0}).raise_for_status()
        wait_for(lambda: not client.get("/api/ps").json()["models"], f"{url} to unload its models")
