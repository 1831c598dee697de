"""A pool in good health, from a user's Pod."""

import json

import pytest

from tests.cluster import manifests
from tests.cluster.pool import chat
from tests.lab.processes import CommandError


def test_kubectl_can_wait_for_both_kinds(pool):
    pool.namespace.wait("condition=Ready", "ollamaendpoint/ollama", "modelroute/chat")
    status = pool.namespace.get("ollamaendpoint", "ollama")["status"]
    assert {server["name"]: server["ready"] for server in status["servers"]} == dict.fromkeys(
        pool.ollama.pods, True
    )
    assert "smol:latest" in status["models"]


@pytest.mark.parametrize("port", [11434, 2330])
def test_a_pod_streams_a_chat_through_the_service(pool, port):
    reply = pool.client.request(f"http://corral:{port}/api/chat", chat(tokens=12), key=pool.key)
    *pieces, last = reply.frames()
    assert len(reply.chunks) > 1
    assert "".join(piece["message"]["content"] for piece in pieces).strip()
    assert (last["done"], last["eval_count"]) == (True, 12)


@pytest.mark.parametrize("key", [None, "not-the-key"])
def test_a_call_without_the_key_is_refused(pool, key):
    assert pool.request("/api/chat", chat(), key=key).status == 401


def test_scraped_token_counts_and_the_ledger_equal_those_of_the_replies(pool):
    key, prompt, completion = "a-key-that-only-this-test-uses", 0, 0
    with pool.applied(manifests.secret("counted", "api-key", key=key, tokensPerMonth="1000000")):
        pool.wait_for_tags(lambda tags: tags.ok, "the new key", key=key)
        for stream in (True, False, True):
            last = pool.request("/api/chat", chat(tokens=7, stream=stream), key=key).frames()[-1]
            prompt += last["prompt_eval_count"]
            completion += last["eval_count"]
        body = {"model": "chat", "messages": chat()["messages"], "max_tokens": 5}
        usage = pool.request("/v1/chat/completions", body, key=key).json()["usage"]
        prompt += usage["prompt_tokens"]
        completion += usage["completion_tokens"]

        assert completion > 21
        labels = {"ollama_endpoint": "ollama", "key": "counted", "source": "reported"}
        scraped = [
            pool.total("corral_tokens_total", type=type, **labels) for type in ("prompt", "completion")
        ]
        assert scraped == [prompt, completion]
        pool.wait_for_usage("counted", requests=4, prompt_tokens=prompt, completion_tokens=completion)


def test_the_operator_can_be_scraped(pool):
    [operator] = pool.pods("operator")
    assert any(sample.name.startswith("corral_operator_") for sample in pool.scrape(operator))


def test_the_service_does_not_expose_metrics(pool):
    assert pool.request("/metrics").status == 404


def test_a_gateway_has_no_root_no_writable_disk_and_no_token(pool):
    def run(*command):
        return pool.namespace.exec("deployment/corral", *command)

    assert run("id", "-u") == "10001\n"
    with pytest.raises(CommandError, match="Read-only file system"):
        run("touch", "/var/tmp/file")
    with pytest.raises(CommandError, match="No such file"):
        run("ls", "/var/run/secrets/kubernetes.io")


@pytest.mark.parametrize("module", ["corral_gateway.cli", "corral_operator.cli"])
def test_the_image_has_bytecode_for_all_that_a_command_imports(pool, module):
    program = f"""
import json, os, sys, {module}
cached = [vars(module).get("__cached__") for module in list(sys.modules.values())]
print(json.dumps({{path: os.path.exists(path) for path in cached if path}}))
"""
    found = json.loads(pool.namespace.exec("deployment/corral", "python", "-c", program))
    assert any(module.partition(".")[0] in path for path in found)
    assert [path for path, exists in found.items() if not exists] == []
