"""Builds small real models for Ollama from weights on Hugging Face.

smol        chat (SmolLM2-135M-Instruct, F16)
smol-q8     the same at Q8_0: another weights file, so it is loaded apart from smol
smol-tools  smol with a template that makes Ollama accept tools
smol-think  smol with a template that makes Ollama accept thinking
minilm      embeddings of 384 dimensions (all-MiniLM-L6-v2)

shallow     smol-tools with one of its 30 layers. It reads long prompts fast, and writes nonsense
"""

import hashlib
import io
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx

from tests.lab.ollama import Ollama, copy_models
from tests.lab.tools import TOOLS, build_once, install, say


@dataclass(frozen=True)
class Weights:
    repository: str
    files: tuple[str, ...]


@dataclass(frozen=True)
class Recipe:
    source: Weights | str  # or the name of a model built earlier
    quantize: str | None = None
    template: str | None = None


_COMMON_FILES = (
    "config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_SMOL = Weights("HuggingFaceTB/SmolLM2-135M-Instruct", (*_COMMON_FILES, "generation_config.json"))
_MINILM = Weights(
    "sentence-transformers/all-MiniLM-L6-v2", (*_COMMON_FILES, "modules.json", "1_Pooling/config.json")
)

# Ollama reads a model's capabilities, and the shape of a tool call, from the fields its template uses.
_TOOLS_TEMPLATE = """\
{{ if .Tools }}<|im_start|>system
You can call these functions:
{{ range .Tools }}{{ .Function }}
{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls -}}
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{- end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
_THINKING_TEMPLATE = """\
{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ if .Think }}<think>{{ end }}"""

RECIPES = {
    "smol": Recipe(_SMOL),
    "smol-q8": Recipe(_SMOL, quantize="q8_0"),
    "smol-tools": Recipe("smol", template=_TOOLS_TEMPLATE),
    "smol-think": Recipe("smol", template=_THINKING_TEMPLATE),
    "minilm": Recipe(_MINILM),
}
SHALLOW = "shallow"
# On a busy machine, threads that wait for each other are many times slower than one thread.
PARAMETERS = {"num_thread": 1}


def store() -> Path:
    """The shared Ollama store, built on first use. Servers work on copies of it."""
    install("ollama")
    return build_once(
        TOOLS / "models", repr((RECIPES, PARAMETERS)), partial(_build, RECIPES, PARAMETERS, _download)
    )


def add_shallow(server: Ollama) -> None:
    """Gives a server that model. It is built apart, as only the tests of long prompts need it."""
    install("ollama")
    recipes = {SHALLOW: Recipe(_SMOL, template=_TOOLS_TEMPLATE)}
    parameters = PARAMETERS | {"top_k": 1}  # the same nonsense at any temperature
    build = partial(_build, recipes, parameters, _download_first_layer)
    copy_models([SHALLOW], build_once(TOOLS / SHALLOW, repr((recipes, parameters)), build), server.store)


def _build(
    recipes: dict[str, Recipe],
    parameters: dict[str, int],
    fetch: Callable[[Weights, str], bytes],
    destination: Path,
) -> None:
    with (
        tempfile.TemporaryDirectory(dir=TOOLS, prefix="building-") as scratch,
        Ollama(Path(scratch), models=()) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        for name, recipe in recipes.items():
            say(f"Building the model {name}")
            request = {"model": name, "quantize": recipe.quantize, "template": recipe.template}
            if isinstance(recipe.source, Weights):
                source = {"files": _upload(recipe.source, fetch, client)}
            else:
                source = {"from": recipe.source}
            reply = client.post(
                "/api/create", json={**request, **source, "parameters": parameters, "stream": False}
            )
            if not reply.is_success:
                raise RuntimeError(f"Ollama could not create {name}: {reply.text}")
        copy_models(list(recipes), server.store, destination)  # which leaves the uploads behind


def _upload(weights: Weights, fetch: Callable[[Weights, str], bytes], client: httpx.Client) -> dict[str, str]:
    """Hands the files to Ollama, and returns their digests by name."""
    digests = {}
    for name in weights.files:
        content = fetch(weights, name)
        digests[name] = "sha256:" + hashlib.sha256(content).hexdigest()
        blob = f"/api/blobs/{digests[name]}"
        if not client.head(blob).is_success:
            client.post(blob, content=io.BytesIO(content)).raise_for_status()
    return digests


def _download(weights: Weights, name: str) -> bytes:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(weights.repository, name, cache_dir=TOOLS / "cache" / "weights")).read_bytes()


def _download_first_layer(weights: Weights, name: str) -> bytes:
    content = _download(weights, name)
    if name == "config.json":
        return json.dumps(json.loads(content) | {"num_hidden_layers": 1}).encode()
    if name != "model.safetensors":
        return content
    # The file is the length of a JSON index, the index, and the tensors. Ollama reads only those listed.
    end = 8 + int.from_bytes(content[:8], "little")
    tensors = json.loads(content[8:end]).items()
    kept = {key: entry for key, entry in tensors if ".layers." not in key or ".layers.0." in key}
    return content[:8] + json.dumps(kept).encode().ljust(end - 8) + content[end:]
