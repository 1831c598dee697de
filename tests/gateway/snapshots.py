"""The parts of a snapshot, as an operator would push them."""

import json

from corral_pool.snapshot import (
    Backend,
    DeclaredModel,
    Endpoint,
    ModelDetails,
    Route,
    Scale,
    Server,
    Timeouts,
)

DETAILS = ModelDetails(
    name="m:latest",
    entry=json.dumps(
        {"name": "m:latest", "model": "m:latest", "size": 7, "digest": "ab" * 32, "details": {}}
    ),
    show=json.dumps(
        {
            "capabilities": ["completion", "tools"],
            "model_info": {"general.architecture": "llama", "llama.context_length": 131072},
        }
    ),
)


def pod(server, name="p0", **fields):
    return Server(name=name, url=getattr(server, "url", server), **fields)


def declaring(*servers, name="gpu", models=("m:latest",), problem="", **fields):
    """An endpoint that declares these models, and has one slot for each on each server."""
    declared = tuple(DeclaredModel(name=model, problem=problem) for model in models)
    return Endpoint(name=name, servers=servers, models=declared, **{"parallel": 1} | fields)


def scaling(*servers, name="gpu", most=2, **fields):
    return declaring(
        *servers, name=name, scale=Scale(kind="StatefulSet", name=name, min=0, max=most), **fields
    )


def routed(*models, **timeouts):
    """The route `r`, which prefers its models in this order."""
    backends = tuple(Backend(model=model, priority=number) for number, model in enumerate(models))
    return Route(name="r", names=("r:latest",), backends=backends, timeouts=Timeouts(**timeouts))
