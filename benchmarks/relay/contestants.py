"""The gateways, each as one process in front of the canned server."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Protocol

from benchmarks.common import manifests
from benchmarks.common.canned import OPENAI_MODEL
from benchmarks.common.nginx import Nginx
from benchmarks.common.packages import command
from benchmarks.common.servers import sharing
from benchmarks.relay.client import KEY, USER_HEADER
from tests.lab.corral import COMMANDS, Gateway
from tests.lab.processes import Process, answers, free_port
from tests.lab.valkey import Valkey


def metered_key(secret: str = KEY) -> object:
    """A front end's key: it has a team, a budget, and people with budgets of their own."""
    plenty = str(10**12)
    limits = {"tokensPerMonth": plenty, "userTokensPerDay": plenty}
    return manifests.key("front-end", secret, team="research", userHeader=USER_HEADER, **limits)


class Relay(Protocol):
    port: int

    @property
    def pid(self) -> int: ...
    def start(self) -> object: ...
    def kill(self) -> None: ...


def corral(
    workdir: Path, upstream: str, *flags: str, command: Path = COMMANDS / "corral", is_metered: bool = False
) -> Gateway:
    endpoints = [
        manifests.endpoint(protocol.lower(), upstream, protocol=protocol, parallel=1024)
        for protocol in ("Ollama", "OpenAI")
    ]
    keys, env = ([metered_key()], {}) if is_metered else ([], {"OLLAMA_AGENT_TOKEN": KEY})
    (workdir / "pool.json").write_text(manifests.dump([*endpoints, *keys]))
    return Gateway(workdir, "-f", "pool.json", *flags, env=env, command=command)


class CorralOnValkey:
    """One replica. `pid` is the gateway's, so Valkey is measured apart."""

    def __init__(self, workdir: Path, upstream: str) -> None:
        self.valkey = Valkey(workdir)
        self._gateway = corral(workdir, upstream, "--valkey", self.valkey.url)
        self.port = self._gateway.port

    @property
    def pid(self) -> int:
        return self._gateway.pid

    def start(self) -> None:
        self.valkey.start()
        sharing([self._gateway.start()])

    def kill(self) -> None:
        self._gateway.kill()
        self.valkey.kill()

    def fallbacks(self) -> list[str]:
        return re.findall("Going on without Valkey.*", self._gateway.log())


class VllmRouter(Process):
    def __init__(self, workdir: Path, upstream: str) -> None:
        self.port = free_port()
        flags = (
            f"--host 127.0.0.1 --port {self.port} --worker-urls {upstream} --policy round_robin "
            f"--log-level error --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
        )
        super().__init__([command("vllm-router"), *flags.split()], workdir / "vllm-router.log", cwd=workdir)

    def ready(self) -> bool:
        return answers(f"http://127.0.0.1:{self.port}/health")


class LiteLLM(Process):
    def __init__(self, workdir: Path, upstream: str) -> None:
        self.port = free_port()
        backend = {"model": f"openai/{OPENAI_MODEL}", "api_base": f"{upstream}/v1", "api_key": "unused"}
        config = {
            "model_list": [{"model_name": OPENAI_MODEL, "litellm_params": backend}],
            "general_settings": {"master_key": KEY},
        }
        (workdir / "litellm.yaml").write_text(json.dumps(config))
        flags = f"--host 127.0.0.1 --port {self.port} --config litellm.yaml --telemetry False"
        # With these it fetches no price list or tokenizer, and reads no .env file.
        env = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "LITELLM_MODE": "PRODUCTION"}
        env["PYTHONDONTWRITEBYTECODE"] = ""  # or every start compiles it anew
        super().__init__([command("litellm"), *flags.split()], workdir / "litellm.log", env, cwd=workdir)

    def ready(self) -> bool:
        return answers(f"http://127.0.0.1:{self.port}/health/liveliness")


# A name that starts with "corral" also gets the growth measure and the ratios to the peers.
CONTESTANTS: dict[str, Callable[[Path, str], Relay]] = {
    "corral": corral,
    "corral-metered": partial(corral, is_metered=True),
    "corral-valkey": CorralOnValkey,
    "nginx": lambda workdir, upstream: Nginx(workdir, [upstream]),
    "vllm-router": VllmRouter,
    "litellm": LiteLLM,
}
