"""Reads the entries of one server's /api/tags and /api/ps. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from corral_gateway.inventory.derived import is_derived, is_derived_from
from corral_gateway.inventory.servers import StoredModel
from corral_pool.names import model_key
from corral_pool.probe import Entry


def by_name(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """The entries of each normal name, by digest, as the server's own order can change between calls."""
    found = defaultdict(list)
    for entry in entries:
        if isinstance(name := entry.get("name"), str):
            found[model_key(name)].append(entry)
    return {name: sorted(same, key=_digest) for name, same in found.items()}


def stored_models(
    listed: Mapping[str, list[Entry]], earlier: Mapping[str, StoredModel]
) -> dict[str, StoredModel]:
    """The models on disk. Each keeps its details, which are marked as old if its content has changed."""
    models = {}
    for name, entries in listed.items():
        if (known := earlier.get(name)) and entries == [known.entry] and not known.other_digests:
            models[name] = known
        elif not is_derived(name):
            first, digests = entries[0], frozenset(map(_digest, entries))
            show, others = known.show if known else None, digests - {_digest(first)}
            is_old = known is not None and (known.show_is_old or known.digests != digests)
            models[name] = StoredModel(first["name"], _digest(first), first, show, others, is_old)
    return models


def loaded_models(running: Mapping[str, list[Entry]], stored: Mapping[str, StoredModel]) -> dict[str, Entry]:
    """One entry for each loaded model, with the name and digest under which the gateway lists it."""
    loaded = {}
    for name, (entry, *_) in running.items():
        if is_derived(name):
            bases = (key for key, model in stored.items() if is_derived_from(name, model.digests))
            # With its base gone it stays under its own name, which no listing shows, as it still takes room.
            if base := next(bases, None):
                model = stored[base]
                loaded[base] = entry | {"name": model.name, "model": model.name, "digest": model.digest}
                continue
        elif name in stored and _digest(entry) in stored[name].other_digests:
            entry = entry | {"digest": stored[name].digest}
        loaded[name] = entry
    return loaded


def _digest(entry: Entry) -> str:
    return str(entry.get("digest", ""))
