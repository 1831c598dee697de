"""What a snapshot keeps of a server's description of a model, and within what size. Pure."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Raw

from corral_pool.snapshot import ModelDetails

MODEL_BYTES = 64 * 2**10
POOL_BYTES = 512 * 2**10  # before the snapshot is compressed
DEEPEST = 16

# The fields of /api/show that are left out: the first group always, and each further one if room is short.
_LEFT_OUT = (
    {"tensors"},
    {"tensors", "license", "modelfile"},
    {"tensors", "license", "modelfile", "template", "system", "messages"},
)


class _Show(msgspec.Struct):
    """The fields of /api/show that a gateway looks into."""

    model_info: dict[str, Any] | None = None
    capabilities: list[str] | None = None


def describe(name: str, entry: Mapping[str, Any], show: Mapping[str, Raw]) -> ModelDetails | None:
    """A server's answers, cut to one model's room. None if they cannot fit, or are not what Ollama sends."""
    try:
        for fields in _LEFT_OUT:
            kept = _without(show, fields)
            details = ModelDetails(name=name, entry=_json(entry), show=_json(kept))
            if size(details) <= MODEL_BYTES:
                decoded = msgspec.json.decode(details.show)
                msgspec.convert(decoded, _Show)
                return details if _is_shallow([entry, decoded], DEEPEST) else None
    except (ValueError, RecursionError):
        pass
    return None


def digest_of(entry: Mapping[str, Any]) -> str:
    return str(entry.get("digest", ""))[:128]


def size(details: ModelDetails) -> int:
    return len(f"{details.name}{details.entry}{details.show}".encode())


@lru_cache(maxsize=1)
def within_budget(models: tuple[ModelDetails, ...]) -> tuple[ModelDetails, ...]:
    """The details cut to the pool's room: first fields of every model go, then the largest models."""
    for fields in _LEFT_OUT[1:]:
        if sum(map(size, models)) > POOL_BYTES:
            models = tuple(_cut(details, fields) for details in models)
    room, fitting = POOL_BYTES, set()
    for details in sorted(models, key=size):
        if (room := room - size(details)) >= 0:
            fitting.add(details.name)
    return tuple(details for details in models if details.name in fitting)


def _cut(details: ModelDetails, fields: set[str]) -> ModelDetails:
    show = msgspec.json.decode(details.show, type=dict[str, Raw])
    return details.model_copy(update={"show": _json(_without(show, fields))})


def _without(show: Mapping[str, Raw], fields: set[str]) -> dict[str, Raw]:
    return {name: value for name, value in show.items() if name not in fields}


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _is_shallow(values: Iterable[object], levels: int) -> bool:
    return levels >= 0 and all(
        _is_shallow(value.values() if isinstance(value, dict) else value, levels - 1)
        for value in values
        if isinstance(value, dict | list)
    )
