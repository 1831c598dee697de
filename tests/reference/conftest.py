from contextlib import ExitStack
from dataclasses import dataclass

import httpx
import pytest
import yaml

from corral_gateway.reference.entry import EXAMPLE_EMBEDDER, EXAMPLE_MODEL
from tests.gateway.pools import endpoint
from tests.lab.corral import Gateway
from tests.lab.fake_ollama import FakeOllama
from tests.lab.models import store
from tests.lab.ollama import Ollama
from tests.lab.registry import Registry

KEY = "the-key-of-the-reference-tests"

_TERSE = {"from": "smol", "parameters": {"num_predict": 4, "temperature": 0}}
# The lab's models under the names that the examples use. None can hear, but Ollama lets one claim to.
_MODELS = {
    EXAMPLE_MODEL: _TERSE,
    EXAMPLE_EMBEDDER: {"from": "minilm"},
    "gemma4": _TERSE | {"info": {"capabilities": ["completion", "audio"]}},
}
# For what the lab's Ollama and models cannot do, by the profile of the fake that has the route.
_FAKED = {
    "0.24": ["x/flux2-klein:latest"],
    "new": ["kokoro:latest", "whisper:latest", "gpt-oss:latest", "clef:latest"],
}


@dataclass
class Stack:
    gateway: Gateway
    pullable: str  # the one name that may be pulled, as its registry is on loopback
    http: httpx.Client


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """A gateway with a key, before an Ollama of its own whose answers are short."""
    workdir = tmp_path_factory.mktemp("reference")
    with ExitStack() as exits:
        registry = exits.enter_context(Registry(store()))
        # Should a name slip through, Ollama can still reach only this registry.
        fence = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://127.0.0.1:{registry.port}")
        ollama = exits.enter_context(Ollama(workdir, fence | {"NO_PROXY": "127.0.0.1"}, ["smol", "minilm"]))
        with httpx.Client(base_url=ollama.url, trust_env=False, timeout=120) as direct:
            for name, recipe in _MODELS.items():
                direct.post("/api/create", json={"model": name, "stream": False} | recipe).raise_for_status()
        flags = ["--endpoint", ollama.url, "--allow-delete", "--default-model", EXAMPLE_MODEL]
        flags += ["--database", f"sqlite:///{workdir}/chats.db"]
        fakes = [exits.enter_context(FakeOllama(models=_FAKED[name], profile=name)) for name in _FAKED]
        # As OpenAI-style servers, they take no part in pulls.
        manifests = [endpoint(f"fake-{fake.port}", fake, protocol="OpenAI") for fake in fakes]
        (workdir / "fakes.yaml").write_text(yaml.safe_dump_all(manifests))
        flags += ["-f", workdir / "fakes.yaml"]
        gateway = exits.enter_context(Gateway(workdir, *flags, env={"OLLAMA_AGENT_TOKEN": KEY}))
        headers = {"Authorization": f"Bearer {KEY}"}
        http = httpx.Client(base_url=gateway.url, headers=headers, trust_env=False, timeout=120)
        yield Stack(gateway, registry.name("minilm"), exits.enter_context(http))
        assert "Traceback" not in gateway.log(), gateway.log()
