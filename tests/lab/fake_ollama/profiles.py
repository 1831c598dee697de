"""The two generations of Ollama that the fake can be."""

from dataclasses import dataclass

_LOAD_OPTIONS = ("num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")


@dataclass(frozen=True)
class Profile:
    version: str
    new: bool  # from 0.30, where llama-server runs the models
    load_options: tuple[str, ...]  # those besides num_ctx whose change reloads a model
    out_of_memory: str
    routes: tuple[str, ...]  # those that the other profile lacks


PROFILES = {
    "0.24": Profile(
        version="0.24.0",
        new=False,
        load_options=_LOAD_OPTIONS,
        out_of_memory="model requires more system memory (21.3 GiB) than is available (14.9 GiB)",
        routes=("/v1/images/generations", "/v1/images/edits"),
    ),
    # No release this new runs in the lab. It follows the source of 0.33, and reports about later ones.
    "new": Profile(
        version="0.40.2",
        new=True,
        load_options=(*_LOAD_OPTIONS, "draft_num_predict"),
        out_of_memory="llama-server process has terminated: exit status 1: cudaMalloc failed: out of memory",
        routes=("/v1/systemone", "/v1/responses/compact", "/v1/audio/speech", "/v1/audio/translations"),
    ),
}
OPTIONAL_ROUTES = tuple(route for profile in PROFILES.values() for route in profile.routes)
