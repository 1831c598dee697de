"""The servers' startup probe, against a real Ollama."""

import os
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.chart.test_render import CHART
from tests.lab.ollama import Ollama
from tests.lab.processes import free_port
from tests.lab.tools import program

pytestmark = pytest.mark.slow

SCRIPT = (CHART / "files/ollama/has-models.sh").read_text()
LONG = f"hf.co/{'a' * 70}/{'b' * 70}:Q4_K_M"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama"), models=["minilm"]) as ollama:
        for name in ("Mini3.2:1b", "team/mini", "host.example:5000/library/mini", LONG):
            body = {"source": "minilm", "destination": name}
            httpx.post(f"{ollama.url}/api/copy", json=body, trust_env=False).raise_for_status()
        yield ollama


def probe(url, folder, text):
    if text is not None:
        (folder / "models").write_text(text)
    path = f"{Path(program('ollama')).parent}:{os.defpath}"
    settings = {"PATH": path, "HOME": str(folder), "OLLAMA_HOST": url}
    command = ["sh", "-c", SCRIPT, "sh", "models"]
    return subprocess.run(command, env=settings, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("name", "stored"),
    [
        ("minilm", True),
        ("MiniLM:Latest", True),
        ("library/minilm", True),
        ("registry.ollama.ai/library/minilm:latest", True),
        ("minilm:local", True),
        ("mini3.2:1B", True),
        ("registry.ollama.ai/team/mini", True),
        ("host.example:5000/library/mini", True),
        (LONG, True),
        ("mini", False),
        ("mini3.2", False),
        ("mini..:latest", False),
        ("host.example:5000/library/minilm", False),
    ],
)
def test_it_reads_a_name_as_ollama_does(server, tmp_path, name, stored):
    assert httpx.post(f"{server.url}/api/show", json={"model": name}, trust_env=False).is_success == stored
    assert probe(server.url, tmp_path, name).returncode == (0 if stored else 1)


@pytest.mark.parametrize("text", ["", "\n", " minilm \r\n\r\nteam/mini\r\n"])
def test_space_and_empty_lines_are_no_models(server, tmp_path, text):
    assert probe(server.url, tmp_path, text).returncode == 0


def test_it_names_what_is_missing_and_runs_none_of_it(server, tmp_path):
    result = probe(server.url, tmp_path, "minilm\n$(>made)\n*\n-e\n")
    assert result.returncode == 1
    assert result.stdout == "Waiting for Corral to pull $(>made):latest *:latest -e:latest\n"
    assert not (tmp_path / "made").exists()


def test_it_fails_with_no_list_and_with_no_server(server, tmp_path):
    assert probe(server.url, tmp_path, None).returncode
    assert probe(f"127.0.0.1:{free_port()}", tmp_path, "").returncode
