"""Real Ollama servers, and Corral in front of them."""

import re
from collections.abc import Sequence
from pathlib import Path

import httpx

from tests.lab.corral import Gateway
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for


def plain_corral(workdir: Path, servers: Sequence[str], *flags: str) -> Gateway:
    """A gateway that is told the servers' URLs and nothing else about them."""
    return Gateway(workdir, *(f"--endpoint={url}" for url in servers), *flags)


def sharing(gateways: Sequence[Gateway]) -> Sequence[Gateway]:
    """The same gateways, once each has joined its Valkey."""
    wait_for(lambda: all(gateway.metric("corral_valkey_up") for gateway in gateways), "Valkey to be joined")
    return gateways


def load(url: str, model: str) -> None:
    httpx.post(f"{url}/api/generate", json={"model": model}, timeout=120, trust_env=False).raise_for_status()


def loaded(url: str) -> list[str]:
    reply = httpx.get(f"{url}/api/ps", timeout=120, trust_env=False).raise_for_status()
    return [model["name"] for model in reply.json()["models"]]


def unload_all(url: str) -> None:
    for model in loaded(url):
        body = {"model": model, "keep_alive": 0}
        httpx.post(f"{url}/api/generate", json=body, timeout=120, trust_env=False).raise_for_status()
    wait_for(lambda: not loaded(url), f"{url} to unload its models")


def loads(server: Ollama) -> int:
    """How often the server has loaded a model. It also starts runners with none, to look for GPUs."""
    return len(re.findall(r'msg="starting runner" .* --model ', server.log()))


def chats_served(server: Ollama) -> int:
    return len(re.findall(r'POST +"/api/chat"', server.log()))
