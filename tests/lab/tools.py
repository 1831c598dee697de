"""Programs from conda-forge, npm and PyPI, installed under `.tools` the first time they are asked for."""

import asyncio
import fcntl
import os
import shutil
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.lab.processes import run

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / ".tools"
BIN = TOOLS / "bin"
_CACHE = TOOLS / "cache"


@dataclass(frozen=True)
class Group:
    """Packages that share one folder, and the programs taken from them."""

    packages: tuple[str, ...]
    programs: tuple[str, ...]


GROUPS = {
    "ollama": Group(packages=("ollama ==0.24.0 cpu*",), programs=("ollama",)),
    "llama.cpp": Group(packages=("llama.cpp ==9222 cpu*",), programs=("llama-server",)),
    # Its bin/nginx is a script that fails behind a link, so callers take sbin/nginx from the group's folder.
    "nginx": Group(packages=("nginx ==1.31.1",), programs=()),
    "firefox": Group(
        packages=("firefox ==157.0", "geckodriver ==0.37.1", "gtk3", "alsa-lib", "dbus", "fonts-conda-forge"),
        programs=("geckodriver",),
    ),
    "postgresql": Group(packages=("postgresql ==18.6",), programs=("initdb", "pg_isready", "postgres")),
    "jq": Group(packages=("jq ==1.8.2",), programs=("jq",)),
    "nodejs": Group(packages=("nodejs ==24.16.0",), programs=()),
    "python3.12": Group(packages=("python ==3.12.11",), programs=()),  # the last for aider and Open WebUI
    "kubernetes": Group(
        packages=(
            "etcd ==3.4.16",
            "kubernetes-client ==1.34.3",
            "kubernetes-helm ==4.2.0",
            "kubernetes-node ==1.34.3",
            "kubernetes-server ==1.34.3",
        ),
        programs=(
            "etcd",
            "etcdctl",
            "helm",
            "kube-apiserver",
            "kube-controller-manager",
            "kube-proxy",
            "kube-scheduler",
            "kubectl",
            "kubelet",
        ),
    ),
    "valkey": Group(packages=("valkey-server ==9.1.0",), programs=("valkey-server",)),
    "prometheus": Group(packages=("prometheus ==2.34.0",), programs=("prometheus",)),
    "node": Group(
        packages=("buildah ==1.43.0", "coredns ==1.8.4", "runc ==1.4.1"),
        programs=("buildah", "coredns", "runc"),
    ),
}

# By the name of the program. Each is pinned whole, as it depends only on its own binary of the same version.
NPM_PACKAGES = {
    "claude": "@anthropic-ai/claude-code@2.1.358",
    "codex": "@openai/codex@0.177.4",
    "opencode": "opencode-ai@1.19.5",
}


def before_use(group_name: str) -> None:
    """A hook that is called before a group is fetched or used. `pytest --quick` replaces it."""


def program(name: str) -> Path:
    """The path of a program in GROUPS, after installing its group if need be."""
    for group_name, group in GROUPS.items():
        if name in group.programs:
            install(group_name)
            return BIN / name
    raise LookupError(f"no group in {__file__} has the program {name!r}")


def install(group_name: str) -> Path:
    """Installs a group, links its programs into BIN, and returns the group's own folder."""
    group = GROUPS[group_name]
    before_use(group_name)

    def build(prefix: Path) -> None:
        say(f"Installing {', '.join(group.packages)}")
        _complete(_install_packages(group.packages, prefix))
        BIN.mkdir(exist_ok=True)
        for name in group.programs:
            target = (prefix / "bin" / name).relative_to(TOOLS)
            if not (TOOLS / target).exists():
                raise LookupError(f"the packages of group {group_name!r} have no program {name!r}")
            (BIN / name).unlink(missing_ok=True)
            (BIN / name).symlink_to(".." / target)

    return build_once(TOOLS / "groups" / group_name, repr(group), build)


def npm_program(name: str) -> Path:
    """The path of a program in NPM_PACKAGES, after installing it if need be. Run it with `node_path()`."""
    package, path = NPM_PACKAGES[name], node_path()

    def build(prefix: Path) -> None:
        say(f"Installing {package}")
        command = ["npm", "install", "--prefix", str(prefix), "--cache", str(_CACHE / "npm"), package]
        quiet = ["--no-audit", "--no-fund", "--no-update-notifier"]
        run([*command, *quiet], env={"PATH": path}, timeout=1200)

    return build_once(TOOLS / "npm" / name, package, build) / "node_modules" / ".bin" / name


def node_path() -> str:
    """A value for PATH that starts with the lab's Node.js."""
    return f"{install('nodejs') / 'bin'}{os.pathsep}{os.environ['PATH']}"


def pypi_program(name: str, *arguments: str, python: str | Path = sys.executable) -> Path:
    """The path of a package's command, after installing it in a virtual environment of its own if need be.

    The arguments are those of `pip install`, and the first is the package.
    """

    def build(folder: Path) -> None:
        say(f"Installing {arguments[0]}")
        run([python, "-m", "venv", "--without-pip", folder])
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        run([*pip, "install", *arguments], timeout=1200)

    return build_once(TOOLS / "peers" / name, " ".join(arguments), build) / "bin" / name


def aider() -> Path:
    return pypi_program("aider", "aider-chat==0.86.2", python=install("python3.12") / "bin" / "python")


def open_webui() -> Path:
    lines = Path(__file__).with_name("open_webui.txt").read_text().splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    python = install("python3.12") / "bin" / "python"
    # It imports a small part of its packages, so compiling them all would take longer than it saves.
    return pypi_program("open-webui", *pins, "--no-deps", "--no-compile", python=python)


PYPI_PROGRAMS = {"aider": aider, "open-webui": open_webui}


def install_copy(group_name: str, prefix: Path) -> Path:
    """Installs a group's packages once more, from the cache, into `prefix`.

    A plain copy would not do: the folder that a package was installed to is written into its programs.
    """
    import rattler

    installed = (install(group_name) / "conda-meta").glob("*.json")
    records = [rattler.PrefixRecord.from_path(file) for file in installed]
    _complete(rattler.install(records, prefix, cache_dir=_CACHE / "packages", show_progress=False))
    return prefix


def build_once(folder: Path, recipe: str, build: Callable[[Path], None]) -> Path:
    """Fills `folder` unless it was finished from the same recipe. Concurrent callers wait for the first."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    finished = folder.with_name(f".{folder.name}.finished")
    with folder.with_name(f".{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder.exists() and finished.exists() and finished.read_text() == recipe):
            finished.unlink(missing_ok=True)
            if folder.exists():
                shutil.rmtree(folder)
            build(folder)
            finished.write_text(recipe)
    return folder


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def _complete(work: Coroutine[Any, Any, None]) -> None:
    with ThreadPoolExecutor() as thread:  # the caller may be inside an event loop
        thread.submit(asyncio.run, work).result()


async def _install_packages(packages: tuple[str, ...], prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=_CACHE / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=_CACHE / "packages")
