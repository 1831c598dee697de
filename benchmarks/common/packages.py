"""Peers from PyPI, each in a virtual environment of its own under `.tools`."""

from pathlib import Path

from tests.lab.tools import pypi_program

REQUIREMENTS = {
    "vllm-router": "vllm-router==0.1.17",
    "litellm": "litellm[proxy]==1.108.0",
    "herd": "ollama-herd==0.11.4",
}


def command(name: str) -> Path:
    """The path of a peer's command, after installing the peer if need be."""
    return pypi_program(name, REQUIREMENTS[name])
