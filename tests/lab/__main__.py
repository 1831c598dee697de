"""Fetches the named tools ahead of their use, so that no test spends its time limit on a download."""

import sys

from tests.lab import models, tools

USUAL = ("ollama", "kubernetes", "llama.cpp", "firefox", "postgresql", "valkey", "prometheus", "jq", "models")

names = sys.argv[1:] or USUAL
known = [*tools.GROUPS, "models"]
if unknown := [name for name in names if name not in known]:
    sys.exit(f"No such tool: {', '.join(unknown)}. There are: {', '.join(known)}.")
for name in names:
    if name == "models":
        models.store()
    else:
        tools.install(name)
