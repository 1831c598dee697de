"""The examples do what their comments say: a real gateway, with each URL replaced by a simulated server's."""

import threading

import pytest
import yaml
from aiohttp import web

from tests.gateway.pools import served_by
from tests.lab.fake_ollama import Script
from tests.lab.processes import wait_for
from tests.lab.tools import ROOT


def example(folder, **servers):
    manifests = list(yaml.safe_load_all((ROOT / "examples" / folder / "pool.yaml").read_text()))
    for manifest in manifests:
        if manifest["kind"] == "OllamaEndpoint":
            manifest["spec"]["url"] = servers[manifest["metadata"]["name"]].url
    return manifests


def placed(response):
    response.raise_for_status()
    return served_by(response), response.headers["x-corral-reason"]


def test_one_machine_loads_its_model_unasked_and_fixes_the_context(fake, serve):
    local = fake(models=["llama3.2:latest"])
    pool = serve(*example("one-machine", local=local))
    wait_for(lambda: local.seen, "the warm model's load")

    assert placed(pool.chat("chat", options={"num_ctx": 2048}))[0] == "local"
    assert {seen.body["options"]["num_ctx"] for seen in local.seen} == {8192}


def test_outside_hosts_serve_while_either_is_away(fake, serve):
    rack, desktop = fake(models=["qwen3:8b"]), fake(models=["qwen3:8b"])
    pool = serve(*example("outside-hosts", rack=rack, desktop=desktop))

    desktop.stop()
    assert placed(pool.chat("chat"))[0] == "rack"

    desktop.start()
    rack.stop()
    pool.wait_until_up("desktop")
    assert placed(pool.chat("chat"))[0] == "desktop"


@pytest.mark.slow
def test_the_cpu_answers_only_while_the_gpu_is_busy_or_down(fake, serve):
    gpu, cpu = (
        fake(models=["qwen3:14b"], loaded=["qwen3:14b"]),
        fake(models=["qwen3:4b"], loaded=["qwen3:4b"]),
    )
    pool = serve(*example("gpu-cpu-overflow", gpu=gpu, cpu=cpu))
    assert placed(pool.chat("chat"))[0] == "gpu"

    gpu.script = Script(gate=threading.Event())
    with pool.stream("chat") as first, pool.stream("chat") as second:
        assert [served_by(first), served_by(second)] == ["gpu", "gpu"]
        assert placed(pool.chat("chat")) == ("cpu", "overflow")

    gpu.stop()
    assert placed(pool.chat("chat")) == ("cpu", "failover")


def test_the_remote_is_reached_only_as_the_fallback(fake, serve):
    async def list_models(request):
        if request.path == "/v1/models":
            return web.json_response({"object": "list", "data": [{"id": "gpt-4o-mini"}, {"id": "dear"}]})
        return None

    own, remote = fake(models=["qwen3:8b"]), fake(models=["gpt-4o-mini:latest"], intercept=list_models)
    pool = serve(*example("remote-fallback", own=own, remote=remote))
    assert placed(pool.chat("chat"))[0] == "own"
    assert pool.chat("dear").status_code == 404
    assert remote.seen == []

    own.stop()
    assert placed(pool.chat("chat")) == ("remote", "failover")
    assert remote.seen[-1].headers["Authorization"] == "Bearer your-token"
