"""Chooses the models that the examples name. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from corral_gateway.api.sessions.choice import first_chat_model, is_embedder
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.reference.entry import EXAMPLE_EMBEDDER, EXAMPLE_MODEL
from corral_pool.names import model_key


class ExampleModels(NamedTuple):
    """The defaults stand in where the reader may know of no such model."""

    chat: str = EXAMPLE_MODEL
    embedder: str = EXAMPLE_EMBEDDER
    stored: str = EXAMPLE_MODEL  # for a copy or a create, which take no route and need an Ollama


def choose(listed: Sequence[ServedModel], default: str | None) -> ExampleModels:
    """`listed` is what the reader may list, and `default` the model that their chats get."""
    declared = [each for each in listed if default and model_key(each.name) == model_key(default)]
    stored = [
        each
        for each in listed
        if not each.route and any(target.server.is_ollama for target in each.described_by)
    ]
    return ExampleModels(
        first_chat_model(declared) or first_chat_model(listed) or EXAMPLE_MODEL,
        min((each.name for each in listed if is_embedder(each)), default=EXAMPLE_EMBEDDER),
        first_chat_model(stored) or EXAMPLE_MODEL,
    )
