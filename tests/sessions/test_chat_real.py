"""Chats with real Ollama."""

import json
import os
import re
import subprocess

import httpx
import pytest

from tests.gateway.pools import Pool, endpoint, route
from tests.lab.corral import Gateway
from tests.lab.llama_server import LlamaServer
from tests.lab.ollama import Ollama
from tests.lab.tools import ROOT, program
from tests.sessions.chats import events, path, refusal, said, say

LINES = r"""
SID=$(curl -s $BASE/v1/chat -d '{"input": "Was ist ein Pool?"}' | jq -r .session_id)
curl -s $BASE/v1/chat -d "{\"input\": \"Und bei einem Ausfall?\", \"session_id\": \"$SID\"}" | jq .output
curl -s $BASE/v1/sessions/$SID | jq .context
curl -s -X POST $BASE/v1/sessions/$SID/compact | jq .context
"""
STREAMING = r"""
curl -sN $BASE/v1/chat -d "{\"input\": \"Danke!\", \"session_id\": \"$SID\", \"stream\": true}"
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """An embedder that sorts first, and one chat model with short answers and 512 tokens of context."""
    workdir = tmp_path_factory.mktemp("ollama")
    with Ollama(workdir, {"OLLAMA_CONTEXT_LENGTH": "512"}, models=("smol-q8", "minilm")) as server:
        parameters = {"num_predict": 12, "num_thread": 1, "temperature": 0}
        body = {"model": "smol-q8", "from": "smol-q8", "parameters": parameters, "stream": False}
        httpx.post(f"{server.url}/api/create", json=body, trust_env=False, timeout=60).raise_for_status()
        yield server


@pytest.fixture(scope="module")
def pool(small, tmp_path_factory):
    manifests = [
        endpoint("a", small, maxContext=512),
        route("endless", "smol-q8", options={"num_predict": 600, "stop": ["§"]}),
    ]
    with Pool(
        tmp_path_factory.mktemp("pool"), manifests, "--default-model", "smol-q8", sessions=True
    ) as pool:
        pool.http.timeout = 300
        yield pool


def test_the_manuals_lines_as_typed(small, tmp_path):
    manual = (ROOT / "docs/chat.md").read_text()
    assert LINES in manual
    assert STREAMING in manual
    with Gateway(tmp_path, "--endpoint", small.url) as gateway:
        env = {"BASE": gateway.url, "PATH": f"{program('jq').parent}:{os.environ['PATH']}"}
        script = ["bash", "-eo", "pipefail", "-c", f"{LINES}echo ---{STREAMING}"]
        printed = subprocess.run(
            script, env=env, capture_output=True, text=True, check=True, timeout=300
        ).stdout
    plain, _, stream = printed.partition("\n---\n")
    output, _, contexts = plain.partition("\n")
    before, after = map(json.loads, re.findall(r"\{[^}]*\}", contexts))
    assert json.loads(output).strip()
    assert 0 < before["tokens"] < before["limit"] == 8192  # to which its 512 can grow
    assert (before["compactions"], after["compactions"]) == (0, 1)
    *deltas, (name, result) = events(stream)
    assert {name for name, _ in deltas} == {"delta"}
    assert (name, result["model"]) == ("result", "smol-q8:latest")
    assert "".join(delta["text"] for _, delta in deltas) == result["output"]


def test_compacting_a_long_chat_lowers_its_tokens_and_the_next_turn_works(pool):
    chat = None
    for day in ("Monday", "Tuesday", "Friday"):
        chat = said(pool, f"On {day} the horses went out to the field by the river. " * 5 + "Where?", chat)
    compacted = pool.http.post(path(chat) + "/compact").json()
    assert (chat["context"]["compactions"], compacted["context"]["compactions"]) == (0, 1)
    assert compacted["context"]["tokens"] < chat["context"]["tokens"] * 0.75
    assert len(compacted["messages"]) == 6
    after = said(pool, "And then?", chat)
    assert after["output"]
    assert after["context"]["tokens"] < chat["context"]["tokens"]


def test_ollama_refuses_what_the_estimate_lets_through(pool):
    expected = "the input does not fit into the model's context of 512 tokens"
    assert refusal(say(pool, "7" * 700)) == (400, expected)  # a token to a digit


def test_an_answer_stops_at_the_end_of_the_context(pool):
    chat = said(pool, "Go on counting: " + " ".join(map(str, range(100, 217))), model="endless")
    assert chat["done_reason"] == "length"
    assert 500 < chat["usage"]["total_tokens"] <= 513


def test_llama_cpp_is_held_to_its_context_too(serve, tmp_path):
    with LlamaServer(tmp_path, "smol-q8", "smol", "--ctx-size", "256", "--predict", "4") as server:
        pool = serve(endpoint("a", server, protocol="OpenAI"), sessions=True)
        chat = said(pool)
        assert chat["context"]["limit"] == 256
        status, message = refusal(say(pool, "7" * 400, chat))
        assert (status, "does not fit into the model's context of 256 tokens" in message) == (400, True)
        assert pool.http.get(path(chat)).json()["context"] == chat["context"]
