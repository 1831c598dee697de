"""Chooses the model for a request that names none. Pure."""

from collections.abc import Iterable, Sequence

from corral_gateway.access.keys import Caller
from corral_gateway.inventory.catalog import ServedModel, Target
from corral_pool.names import model_key
from corral_pool.snapshot import Route


def declared_default(routes: Sequence[Route], configured: str | None, caller: Caller) -> str | None:
    """The default that a route or the flag names, if the caller may use it."""
    named = [name for route in routes if route.default for name in route.names]
    return next((name for name in [*named, configured] if name and caller.may_use(model_key(name))), None)


def first_chat_model(served_models: Iterable[ServedModel]) -> str | None:
    """The default where none is declared. It depends on neither load nor health, so it stays the same."""
    # Only Ollama says what its models can do, so those come first.
    ranked = [
        (not all(target.server.is_ollama for target in served_model.described_by), served_model.name)
        for served_model in served_models
        if not is_embedder(served_model) and all(map(_is_safe_choice, served_model.described_by))
    ]
    return min(ranked)[1] if ranked else None


def is_embedder(served_model: ServedModel) -> bool:
    stated = (
        [list(served_model.route.capabilities)]
        if served_model.route and served_model.route.capabilities
        else []
    )
    lists = stated or [target.model.capabilities for target in served_model.described_by]
    return bool(lists) and all("embedding" in found and "completion" not in found for found in lists)


def _is_safe_choice(target: Target) -> bool:
    model = target.model
    if model.entry.get("remote_host"):
        return False  # nobody asked for their prompt to go to Ollama's cloud
    if not target.server.is_ollama and any(word in model.name.lower() for word in ("embed", "rerank")):
        return False
    return "completion" in model.capabilities
