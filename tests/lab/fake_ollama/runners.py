"""The models that a fake has loaded, and when it loads them again."""

import threading
from dataclasses import dataclass, field

from tests.lab.fake_ollama.profiles import Profile
from tests.lab.fake_ollama.prompts import Controls
from tests.lab.fake_ollama.replies import Refusal
from tests.lab.fake_ollama.script import passed


@dataclass(frozen=True)
class Runner:
    context: int
    settings: dict[str, object]  # a request with other settings reloads the model


@dataclass
class Runners:
    """One server's runners. Each `..._at` is the context from which a load has that effect."""

    default_context: int = 512
    trained: int = 8192
    out_of_memory_at: int | None = None  # it fails, having evicted every model in search of room
    spills_at: int | None = None  # /api/ps shows only part of it on the GPU
    evicts_at: int | None = None  # the other models are unloaded
    gate: threading.Event | None = None  # a load waits until this is set, and a new Ollama's /api/ps too
    loads: list[tuple[str, int]] = field(default_factory=list)  # the model and context of each attempt
    loaded: dict[str, Runner] = field(default_factory=dict)
    loading: int = 0

    def needed_for(self, controls: Controls, profile: Profile) -> Runner:
        asked = controls.options.get("num_ctx") or self.default_context
        context = min(asked, self.trained)
        settings = {name: controls.options.get(name) for name in profile.load_options}
        if profile.new:
            return Runner(context, settings | {"shift": controls.shift})
        return Runner(context, settings | {"num_ctx": asked})

    async def get(self, model: str, controls: Controls, profile: Profile) -> Runner:
        """The runner for a request, which is loaded first if need be."""
        runner = self.needed_for(controls, profile)
        if self.loaded.get(model) == runner:
            return runner
        self.loads.append((model, runner.context))
        self.unload(model)
        self.loading += 1
        try:
            await passed(self.gate)
        finally:
            self.loading -= 1
        if _reaches(runner, self.out_of_memory_at):
            self.loaded.clear()
            raise Refusal(500, profile.out_of_memory)
        if _reaches(runner, self.evicts_at):
            self.loaded.clear()
        self.loaded[model] = runner
        return runner

    def unload(self, model: str) -> None:
        self.loaded.pop(model, None)

    def memory(self, model: str) -> dict[str, int]:
        """The figures of a loaded model in /api/ps."""
        runner = self.loaded[model]
        size = 1000 + runner.context
        on_gpu = size // 2 if _reaches(runner, self.spills_at) else size
        return {"size": size, "size_vram": on_gpu, "context_length": runner.context}


def _reaches(runner: Runner, context: int | None) -> bool:
    return context is not None and runner.context >= context
