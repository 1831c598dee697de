"""Names for the models that we derive on a server, to fix options that /v1 cannot carry."""

import hashlib
from collections.abc import Iterable

import msgspec

from corral_pool.snapshot import Options

_NAMESPACE = "corral-derived/"


def derived_name(digest: str, options: Options) -> str:
    content = digest.encode() + msgspec.json.encode(options, order="sorted")
    return f"{_NAMESPACE}{digest[:12]}:{hashlib.sha256(content).hexdigest()[:20]}"


def is_derived(name: str) -> bool:
    return name.startswith(_NAMESPACE)


def is_derived_from(name: str, digests: Iterable[str]) -> bool:
    return any(name.startswith(f"{_NAMESPACE}{digest[:12]}:") for digest in digests)
