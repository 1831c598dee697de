"""Fetches the named tools ahead of their use, so that no test spends its time limit on a download."""

import sys

from tests.lab import models, tools

USUAL = (
    *("ollama", "kubernetes", "llama.cpp", "firefox", "postgresql", "valkey", "prometheus", "jq", "models"),
    *(*tools.NPM_PACKAGES, *tools.PYPI_PROGRAMS),
)

names = sys.argv[1:] or USUAL
known = [*tools.GROUPS, *tools.NPM_PACKAGES, *tools.PYPI_PROGRAMS, "models"]
if unknown := [name for name in names if name not in known]:
    sys.exit(f"No such tool: {', '.join(unknown)}. There are: {', '.join(known)}.")
for name in names:
    if name == "models":
        models.store()
    elif name in tools.PYPI_PROGRAMS:
        tools.PYPI_PROGRAMS[name]()
    elif name in tools.NPM_PACKAGES:
        tools.npm_program(name)
    else:
        tools.install(name)
