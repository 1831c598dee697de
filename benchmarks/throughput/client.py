"""A client of Ollama's API, for a gateway or a server."""

import string
import time
from collections.abc import Sequence
from typing import Any

import aiohttp

from benchmarks.fleet.prompts import Prompt
from benchmarks.fleet.server import Request
from tests.lab.embedder import vector_of

Message = dict[str, str]
_LETTERS = string.ascii_letters


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(600))


def as_text(prompt: Prompt) -> str:
    """A word of three letters for each token. With its space, a gateway counts that as one token too."""
    base = len(_LETTERS)
    words = ("".join(_LETTERS[number // base**place % base] for place in range(3)) for number, _ in prompt)
    return "".join(f"{word} " * tokens for word, (_, tokens) in zip(words, prompt, strict=True))


async def chat(http: aiohttp.ClientSession, url: str, request: Request, history: list[Message]) -> float:
    """Sends the prompt as the next turn of `history`, which it extends. Returns the first byte's seconds."""
    text, began = as_text(request.prompt), time.monotonic()
    history.append({"role": "user", "content": text[sum(len(message["content"]) for message in history) :]})
    body = {"messages": history, "stream": request.streams, "options": {"num_predict": request.output}}
    unloading = {"keep_alive": 0} if request.unloads else {}
    async with await _post(http, f"{url}/api/chat", request.model, body | unloading) as response:
        seconds = time.monotonic() - began
        if b'"eval_count"' not in (reply := await response.read()):
            raise SystemExit(f"an answer of {request.model} did not end: {reply[-200:]!r}")
    history.append({"role": "assistant", "content": text[-4:] * request.output})
    return seconds


async def embed(http: aiohttp.ClientSession, url: str, model: str, texts: Sequence[str]) -> float:
    """The seconds that it took. The vectors must be the right ones."""
    began = time.monotonic()
    async with await _post(http, f"{url}/api/embed", model, {"input": texts}) as response:
        vectors = (await response.json())["embeddings"]
    seconds = time.monotonic() - began
    if vectors != [vector_of(text) for text in texts]:
        raise SystemExit("the vectors are not those of the texts")
    return seconds


async def load(http: aiohttp.ClientSession, url: str, model: str) -> None:
    async with await _post(http, f"{url}/api/generate", model, {}) as response:
        await response.read()


async def _post(
    http: aiohttp.ClientSession, url: str, model: str, body: dict[str, Any]
) -> aiohttp.ClientResponse:
    response = await http.post(url, json={"model": model, **body})
    if not response.ok:
        raise SystemExit(f"{url} answered {response.status} for {model}: {await response.text()}")
    return response
