"""Fetches what the demo and most tests need, so that no test spends its time limit on a download."""

from tests.lab import models, tools

tools.install("ollama")
tools.install("kubernetes")
tools.install("llama.cpp")
tools.install("firefox")
models.store()
