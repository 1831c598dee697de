"""The real `ollama` CLI and SDK, through a gateway, on two real servers with stores of their own."""

import json
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import ollama as sdk
import pytest

from tests.gateway.pools import Pool, bearer, endpoint, key, key_of, route
from tests.lab.corral import Sidecar
from tests.lab.models import store
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for
from tests.lab.registry import Registry
from tests.lab.tools import program


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("cli")
    with ExitStack() as stack:
        a = stack.enter_context(Ollama(home, models=["smol-q8", "smol-tools"]))
        b = stack.enter_context(Ollama(home, models=["smol-q8"]))
        registry = stack.enter_context(Registry(store()))
        manifests = [
            endpoint("a", a),
            endpoint("b", b),
            route("chat", "smol-q8", options={"num_predict": 4, "temperature": 0}),
            key("admin", admin="true"),
            key("user"),
        ]
        pool = stack.enter_context(Pool(home / "pool", manifests, "--allow-delete"))

        def cli(*args, caller="admin", ok=True, through=pool):
            env = {"HOME": str(home), "OLLAMA_HOST": f"{through.url}/k/{key_of(caller)}/"}
            done = subprocess.run(
                [program("ollama"), *args], env=env, input="", capture_output=True, text=True, timeout=240
            )
            assert (done.returncode == 0) == ok, done.stderr
            return done

        client = sdk.Client(pool.url, headers={"x-api-key": key_of("admin")}, trust_env=False)
        yield SimpleNamespace(a=a, b=b, registry=registry, pool=pool, cli=cli, sdk=client, home=home)
        for text in (pool.log(), pool.metrics(), a.log(), b.log()):
            assert not any(key_of(caller) in text for caller in ("admin", "user", "stranger"))


def listed(server, path="/api/tags"):
    return {model["name"] for model in httpx.get(server.url + path, trust_env=False).json()["models"]}


def first_column(done):
    return [line.split()[0] for line in done.stdout.splitlines()[1:]]


def test_list_and_show(lab):
    names = first_column(lab.cli("list", caller="user"))
    assert {"chat:latest", "smol-q8:latest", "smol-tools:latest"} <= set(names)
    assert len(names) == len(set(names))
    assert "Q8_0" in lab.cli("show", "chat", caller="user").stdout
    assert not lab.cli("list", caller="stranger", ok=False).stdout


def test_run_ps_and_stop(lab):
    assert lab.cli("run", "chat", "Say hello", caller="user").stdout.strip()
    wait_for(lambda: "chat:latest" in first_column(lab.cli("ps")), "ps to list the model")
    lab.cli("stop", "chat", caller="user")
    wait_for(lambda: not listed(lab.a, "/api/ps") | listed(lab.b, "/api/ps"), "the servers to unload it")


def test_pull_then_rm(lab):
    name = lab.registry.name("minilm:latest")
    drawn = lab.cli("pull", "--insecure", name).stderr
    assert "100%" in drawn
    assert "success" in drawn
    assert name in listed(lab.a) & listed(lab.b)
    assert name in first_column(lab.cli("list"))

    steps = list(lab.sdk.pull(name, insecure=True, stream=True))
    direct = list(sdk.Client(lab.a.url, trust_env=False).pull(name, insecure=True, stream=True))
    assert [step.status for step in steps if not step.digest] == [s.status for s in direct if not s.digest]
    assert {s.digest: (s.completed, s.total) for s in steps} == {
        s.digest: (s.completed, s.total) for s in direct
    }
    assert lab.sdk.pull(name, insecure=True).status == "success"

    assert "admin key" in lab.cli("rm", name, caller="user", ok=False).stderr
    assert f"deleted '{name}'" in lab.cli("rm", name).stdout
    assert name not in listed(lab.a) | listed(lab.b)
    assert name not in first_column(lab.cli("list"))
    assert "not found" in lab.cli("rm", name, ok=False).stderr


def test_a_failed_pull_names_the_servers(lab):
    name = lab.registry.name("absent")
    error = lab.cli("pull", "--insecure", name, ok=False).stderr.splitlines()[-1]
    assert f"a/127.0.0.1:{lab.a.port}, b/127.0.0.1:{lab.b.port}: pull model manifest" in error
    with pytest.raises(sdk.ResponseError) as raised:
        lab.sdk.pull(name, insecure=True)
    assert raised.value.status_code == 500


def test_cp_goes_to_the_holders(lab):
    lab.cli("cp", "smol-tools", "spare")
    assert "spare:latest" in listed(lab.a) - listed(lab.b)
    assert lab.sdk.delete("spare").status == "success"
    assert "spare:latest" not in listed(lab.a)


def test_create_from_a_model(lab):
    modelfile = lab.home / "Modelfile"
    modelfile.write_text("FROM smol-q8\nSYSTEM Be brief.\n")
    lab.cli("create", "brief", "-f", modelfile)
    assert "brief:latest" in listed(lab.a) & listed(lab.b)
    assert lab.cli("show", "--system", "brief").stdout.strip() == "Be brief."


def test_create_from_a_gguf_file(lab):
    manifest = json.loads((store() / "manifests/registry.ollama.ai/library/minilm/latest").read_text())
    [digest] = (layer["digest"] for layer in manifest["layers"] if layer["mediaType"].endswith(".model"))
    weights, modelfile = lab.home / "weights.gguf", lab.home / "Modelfile"
    weights.write_bytes((store() / "blobs" / digest.replace(":", "-")).read_bytes())
    modelfile.write_text("FROM ./weights.gguf\n")

    def mixed_digests():
        return lab.pool.http.get(f"{lab.pool.admin_url}/status", headers=bearer("admin")).json()[
            "mixed_digests"
        ]

    def uploads(status):
        return lab.pool.metric("corral_requests_total", path="/api/blobs/{digest}", status=status)

    assert "admin key" in lab.cli("create", "mine", "-f", modelfile, caller="user", ok=False).stderr
    assert "success" in lab.cli("create", "mine", "-f", modelfile).stderr
    assert "mine:latest" in listed(lab.a) & listed(lab.b)
    assert mixed_digests() == ["mine:latest"]  # Ollama writes its store's path into the manifest
    lab.sdk.create("mine", from_="mine")
    assert mixed_digests() == []
    assert len(lab.sdk.embed("mine", "Hello").embeddings[0]) == 384

    sdk.Client(lab.b.url, trust_env=False).delete("mine")  # which takes the file with it
    with Sidecar(lab.home, lab.pool.url) as sidecar:
        for name in ("mine", "twin"):
            lab.cli("create", name, "-f", modelfile, through=sidecar)
    assert (uploads("201"), uploads("200")) == (2, 1)
    assert lab.sdk.create("third", files={"m.gguf": lab.sdk.create_blob(weights)}).status == "success"
    for name in ("mine", "twin", "third"):
        assert f"{name}:latest" in listed(lab.a) & listed(lab.b)
        lab.sdk.delete(name)


def test_a_route_can_be_pulled_but_not_removed(lab):
    assert "success" in lab.cli("pull", "chat").stderr
    assert "ModelRoute 'chat'" in lab.cli("rm", "chat", ok=False).stderr
    assert "used by the ModelRoute 'chat'" in lab.cli("rm", "smol-q8", ok=False).stderr
    assert "smol-q8:latest" in listed(lab.a) & listed(lab.b)
