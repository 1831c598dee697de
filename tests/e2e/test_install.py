"""Corral installed outside the checkout, with only the dependencies that it declares."""

import shutil
import sys
from pathlib import Path

import httpx
import pytest

from tests.lab.corral import Gateway
from tests.lab.processes import run, wait_for
from tests.lab.tools import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]  # pip may have to download every dependency


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the work tree as it is now, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    listed = run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "--message=Work tree"]):
        run([*git, *arguments], cwd=copy)
    return copy


def wheel(repository, workdir):
    run([sys.executable, "-m", "build", "--outdir", workdir, repository], timeout=300)  # by way of the sdist
    (built,) = workdir.glob("corral-*.whl")
    return built


def git_url(repository, workdir):
    return f"git+{repository.as_uri()}"


def missing_files(repository, site_packages):
    """The packages' files that were not installed, such as a page's scripts, a migration or the Lua file."""
    files = [file for file in repository.glob("*/corral_*/**/*") if file.is_file()]
    assert {".js", ".css", ".html", ".lua"} <= {file.suffix for file in files}
    installed = (site_packages.joinpath(*file.relative_to(repository).parts[1:]) for file in files)
    return [file for file in installed if not file.is_file()]


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_corral_serves_a_chat(source, repository, ollama, tmp_path):
    venv = tmp_path / "venv"
    python = venv / "bin/python"
    run([sys.executable, "-m", "venv", "--without-pip", venv])
    pip = [sys.executable, "-m", "pip", "--python", python]
    options = ["--no-compile", "--constraint", ROOT / "constraints.txt"]
    run([*pip, "install", *options, source(repository, tmp_path)], cwd=tmp_path, timeout=600)

    location = run([python, "-c", "import corral_gateway; print(corral_gateway.__file__)"], cwd=tmp_path)
    assert Path(location.strip()).is_relative_to(venv)
    assert not missing_files(repository, Path(location.strip()).parent.parent)
    assert "namespace" in run([venv / "bin/corral-operator", "--help"], cwd=tmp_path)

    with Gateway(tmp_path, "--endpoint", ollama.url, command=venv / "bin/corral") as gateway:
        request = {
            "model": "smol",
            "messages": [{"role": "user", "content": "Name a farm animal."}],
            "options": {"temperature": 0, "num_predict": 8},
            "stream": False,
        }
        reply = httpx.post(f"{gateway.url}/api/chat", json=request, timeout=120, trust_env=False)
        assert reply.status_code == 200, reply.text
        assert reply.json()["message"]["content"]
        assert gateway.url in gateway.log()
        # A listing of chats shows that the tables were made.
        listing = f"{gateway.url}/v1/sessions"
        wait_for(lambda: httpx.get(listing, timeout=60, trust_env=False).is_success, "the chat store", 120)
    shutil.rmtree(venv)  # pytest keeps the folders of its last runs, and this one is large
