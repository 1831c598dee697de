"""A real Ollama server with a model store of its own."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from tests.lab.processes import Process, answers, free_port
from tests.lab.tools import program

ALL = ("smol", "smol-q8", "smol-tools", "smol-think", "minilm")


class Ollama(Process):
    """Keeps its port and its store across restarts."""

    def __init__(
        self,
        workdir: Path,
        env: Mapping[str, str] | None = None,
        models: Sequence[str] = ALL,
        port: int | None = None,
    ) -> None:
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        home = workdir / f"ollama-{self.port}"
        self.store = home / "models"
        self.store.mkdir(parents=True)
        if models:
            from tests.lab.models import store  # which itself runs an Ollama, with no models

            copy_models(models, store(), self.store)
        settings = {
            "HOME": str(home),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_MODELS": str(self.store),
            "OLLAMA_NO_CLOUD": "1",
        }
        super().__init__([program("ollama"), "serve"], home / "ollama.log", {**settings, **(env or {})})

    def ready(self) -> bool:
        return answers(f"{self.url}/api/version")


def copy_models(names: Sequence[str], source: Path, destination: Path) -> None:
    """Copies models between stores. Weights are linked, so a copy takes no time or space."""
    for name in names:
        manifest = source / "manifests/registry.ollama.ai/library" / name / "latest"
        copy = destination / manifest.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(manifest, copy)
        (destination / "blobs").mkdir(exist_ok=True)
        content = json.loads(manifest.read_text())
        for layer in [content["config"], *content["layers"]]:
            blob = Path("blobs", layer["digest"].replace(":", "-"))
            if (destination / blob).exists():
                continue
            try:
                (destination / blob).hardlink_to(source / blob)
            except OSError:  # another file system
                (destination / blob).symlink_to(source / blob)
