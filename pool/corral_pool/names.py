"""Model names as Ollama reads them: `[scheme://][host/][namespace/]model[:tag]`."""

import re
from collections.abc import Iterable
from functools import lru_cache

_DEFAULT_HOST = "registry.ollama.ai"
_DEFAULT_NAMESPACE = "library"
_DEFAULT_START = re.compile(f"^({re.escape(_DEFAULT_HOST)}/)?({_DEFAULT_NAMESPACE}/)?", re.IGNORECASE)
_LONGEST = 620
# What Go counts as space: all that Python does, but for four ASCII separators.
_SPACE = "".join(filter(str.isspace, map(chr, range(0x3001)))).replace("\x1c\x1d\x1e\x1f", "")
_NAME = re.compile(
    r"(?:(?:(?:(?!://)(?s:.))*://)?(?P<host>\w[\w.:-]{0,349})/(?=[^/]+/))?"
    r"(?:(?P<namespace>\w[\w-]{0,79})/)?"
    r"(?P<model>\w[\w.-]{0,79})"
    r"(?::(?P<tag>\w[\w.-]{0,79}))?",
    re.ASCII,
)


class InvalidModelName(ValueError):
    """A model name that Ollama would refuse."""


def listed_name(name: str) -> str:
    """The name as `/api/tags` would list it: `library/Chat` is `Chat:latest`."""
    if len(name) > 2 * _LONGEST:  # before trimming, so that no padded name is cached
        raise InvalidModelName("too long for a model name")
    spelled = name.strip(_SPACE)
    base, colon, suffix = spelled.rpartition(":")
    if colon and suffix.strip(_SPACE).lower() == "local":
        spelled = base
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


def listed_alias(alias: str) -> str:
    """Like `listed_name`, but takes a wildcard too, which gets no tag: `library/claude-*` is `claude-*`."""
    return _DEFAULT_START.sub("", alias) if is_wildcard(alias) else listed_name(alias)


def is_wildcard(alias: str) -> bool:
    return alias.endswith("*")


def best_wildcard(key: str, wildcards: Iterable[str]) -> str | None:
    """The longest of the wildcards that match a name. All are as `model_key` gives them."""
    if not 0 < len(key) <= _LONGEST:  # a reply repeats the name in every frame
        return None
    return max((wildcard for wildcard in wildcards if key.startswith(wildcard[:-1])), key=len, default=None)


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    """The form in which two spellings of one model are equal."""
    return listed_name(name).lower()


def shown_name(name: str) -> str:
    """Like `listed_name`, but takes the ids of OpenAI servers too, such as `/models/x.gguf`."""
    try:
        return listed_name(name)
    except InvalidModelName:
        return name


def model_key(name: str) -> str:
    """Like `normal_name`, but takes any id."""
    try:
        return normal_name(name)
    except InvalidModelName:
        return name.lower()
