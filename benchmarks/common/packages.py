"""Peers from PyPI, each in a virtual environment of its own under `.tools`."""

import sys
from pathlib import Path

from tests.lab.processes import run
from tests.lab.tools import TOOLS, build_once, say

REQUIREMENTS = {"vllm-router": "vllm-router==0.1.17", "litellm": "litellm[proxy]==1.108.0"}


def command(name: str) -> Path:
    """The path of a peer's command, after installing the peer if need be."""
    requirement = REQUIREMENTS[name]

    def build(folder: Path) -> None:
        say(f"Installing {requirement}")
        run([sys.executable, "-m", "venv", "--without-pip", folder])
        pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python")]
        run([*pip, "install", requirement], timeout=1200)

    return build_once(TOOLS / "peers" / name, requirement, build) / "bin" / name
