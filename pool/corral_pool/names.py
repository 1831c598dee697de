"""Model names as Ollama reads them: `[scheme://][host/][namespace/]model[:tag]`."""

import re
from functools import lru_cache

_DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_NAMESPACE = "library"
_LONGEST = 620
_NAME = re.compile(
    r"(?:(?:[^/]*://)?(?P<host>\w[\w.:-]{0,349})/(?=[^/]+/))?"
    r"(?:(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})"
    r"(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)


class InvalidModelName(ValueError):
    """Ollama would refuse this name."""


def listed_name(name: str) -> str:
    """The name as `/api/tags` would list it: `library/Chat` is `Chat:latest`."""
    spelled = name.strip()
    if spelled.lower().endswith(":local"):
        spelled = spelled[: -len(":local")]
    parts = _NAME.fullmatch(spelled) if len(spelled) <= _LONGEST else None
    if parts is None:
        raise InvalidModelName(
            "not a model name: write [host/][namespace/]model[:tag] with letters, digits, '_', '-' and '.'"
        )
    host, namespace = parts["host"] or _DEFAULT_HOST, parts["namespace"] or _DEFAULT_NAMESPACE
    short = f"{parts['model']}:{parts['tag'] or 'latest'}"
    if host.lower() != _DEFAULT_HOST:
        return f"{host}/{namespace}/{short}"
    return short if namespace.lower() == _DEFAULT_NAMESPACE else f"{namespace}/{short}"


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """The form in which two spellings of one model are equal."""
    return listed_name(name).lower()
