"""A real llama.cpp server, on the weights of one of the lab's models."""

import json
from pathlib import Path

from tests.lab.models import store
from tests.lab.processes import Process, answers, free_port
from tests.lab.tools import program


class LlamaServer(Process):
    """Serves `weights` as the model `alias`, on one thread."""

    def __init__(self, workdir: Path, weights: str, alias: str, *args: str | Path) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        model = ["--model", weights_file(weights), "--alias", alias]
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        small = ["--threads", "1", "--parallel", "1", "--no-warmup"]
        super().__init__(
            [program("llama-server"), *model, *address, *small, *args],
            workdir / f"llama-server-{self.port}.log",
            {"HOME": str(workdir), "MKL_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        )

    def ready(self) -> bool:
        return answers(f"{self.url}/health")


def weights_file(name: str) -> Path:
    manifest = json.loads((store() / "manifests/registry.ollama.ai/library" / name / "latest").read_text())
    [digest] = [layer["digest"] for layer in manifest["layers"] if layer["mediaType"].endswith(".model")]
    return store() / "blobs" / str(digest).replace(":", "-")
