"""The models that an endpoint should have, whether or not one of its servers has them now. Pure."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

import msgspec
from msgspec import Raw

from corral_gateway.inventory.servers import LiveServer, StoredModel
from corral_pool.names import model_key
from corral_pool.probe import Entry, bare_entry
from corral_pool.snapshot import Endpoint, ModelDetails, Server, Snapshot

_NO_SERVER = Server(name="", url="", ready=False)


def placeholders(snapshot: Snapshot, departed: Mapping[str, Mapping[str, StoredModel]]) -> list[LiveServer]:
    """For each endpoint that expects models, a server that has them and is never up.

    `departed` holds, by endpoint, the models of Pods that have left and have no successor yet.
    """
    described = _described(snapshot.model_details)
    servers = (_placeholder(each, described, departed.get(each.name, {})) for each in snapshot.endpoints)
    return [server for server in servers if server.models]


def _placeholder(
    endpoint: Endpoint, described: Mapping[str, StoredModel], departed: Mapping[str, StoredModel]
) -> LiveServer:
    # No request starts a server for an undeclared model, so at zero it is not expected back.
    models = {} if endpoint.scales_to_zero and not endpoint.servers else dict(departed)
    for declared in endpoint.models:
        key, entry = model_key(declared.name), bare_entry(declared.name)
        by_name = StoredModel(declared.name, entry["digest"], entry, None)
        models[key] = described.get(key) or departed.get(key) or by_name
    return LiveServer(endpoint, _NO_SERVER, models=models)


def _described(details: Iterable[ModelDetails]) -> dict[str, StoredModel]:
    models = {}
    for each in details:
        with suppress(ValueError, KeyError):  # then it is listed by its name alone
            entry = msgspec.json.decode(each.entry, type=Entry)
            show = msgspec.json.decode(each.show, type=dict[str, Raw])
            models[each.name] = StoredModel(str(entry["name"]), str(entry.get("digest", "")), entry, show)
    return models
