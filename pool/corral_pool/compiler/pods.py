"""OLLAMA_NUM_PARALLEL, read from a Pod's spec. What cannot be read counts as not set."""

import re
from collections.abc import Mapping

from corral_pool.compiler.index import Manifest, list_in, section
from corral_pool.resources import MOST_PARALLEL

_VARIABLE = "OLLAMA_NUM_PARALLEL"


def pod_parallel(pod: Manifest, port: int) -> int | None:
    """OLLAMA_NUM_PARALLEL of the container that declares the port, else of the only one that sets it."""
    spec = section(pod, "spec")
    sidecars = [each for each in _items(spec, "initContainers") if each.get("restartPolicy") == "Always"]
    containers = [*_items(spec, "containers"), *sidecars]
    serving = [container for container in containers if _declares(container, port)]
    settings = [found[-1] for found in map(_settings, serving or containers) if found]  # the last wins
    return _parse(settings[0].get("value")) if len(settings) == 1 else None


def _items(parent: Manifest, name: str) -> list[Manifest]:
    return [item for item in list_in(parent, name) if isinstance(item, Mapping)]


def _declares(container: Manifest, port: int) -> bool:
    return any(
        each.get("containerPort") == port and each.get("protocol") in (None, "TCP")
        for each in _items(container, "ports")
    )


def _settings(container: Manifest) -> list[Manifest]:
    return [variable for variable in _items(container, "env") if variable.get("name") == _VARIABLE]


def _parse(value: object) -> int | None:
    """Parses the variable as Ollama's `envconfig.Uint` does. Its scheduler takes 0 for 1."""
    digits = re.fullmatch("0*([0-9]{1,19})", str(value).strip().strip("\"'"))
    if not digits or int(digits[1]) >= 2**63:
        return None
    return min(max(int(digits[1]), 1), MOST_PARALLEL)
