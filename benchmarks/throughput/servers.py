"""The simulated Ollama of benchmarks/fleet behind HTTP, in real time. A word is a token."""

import asyncio
import itertools
import json
import zlib
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from aiohttp import web

from benchmarks.fleet.clock import RealClock
from benchmarks.fleet.prompts import Prompt
from benchmarks.fleet.server import Machine, Request, Server
from tests.lab.embedder import vector_of
from tests.lab.fake_ollama import PROFILES, FakeOllama, Runners
from tests.lab.fake_ollama.prompts import Body, Controls, inputs_of, messages_of
from tests.lab.fake_ollama.replies import OllamaWire

_USUAL_OUTPUT = 25


class HttpServer:
    """It answers /api/ps and Ollama's own inference routes, and a fake Ollama answers the rest."""

    def __init__(self, stack: ExitStack, load_seconds: Mapping[str, float], machine: Machine) -> None:
        self._clock = RealClock()
        self.simulated = Server(self._clock, load_seconds, machine)
        self._profile = "new" if self.simulated.profile.kept_tokens else "0.24"
        names = [f"{model}:latest" for model in load_seconds]
        self.url = stack.enter_context(FakeOllama(names, profile=self._profile, intercept=self._handle)).url

    async def _handle(self, request: web.Request) -> web.StreamResponse | None:
        if request.path == "/api/ps":
            self._clock.catch_up()
            return web.json_response(
                {"models": [self._entry(*each) for each in self.simulated.loaded().items()]}
            )
        if request.path == "/api/embed":
            return await self._embed(await request.json())
        if request.path in ("/api/chat", "/api/generate"):
            return await self._generate(request, await request.json())
        return None

    def _entry(self, model: str, expires: float) -> Body:
        expiry = datetime.now(UTC) + timedelta(seconds=expires - self._clock.now)
        memory = {"size": 1000, "size_vram": 1000, "context_length": Runners.trained}
        name = f"{model}:latest"
        return {"name": name, "model": name, "expires_at": expiry.isoformat(), **memory}

    def _send(self, request: Request) -> tuple[asyncio.Event, asyncio.Event]:
        """Returns the events of its first token and its end."""
        started, done = asyncio.Event(), asyncio.Event()
        request.on_first_token, request.on_done = started.set, done.set
        self._clock.catch_up()
        self.simulated.send(request)
        return started, done

    async def _embed(self, body: Body) -> web.Response:
        texts, unloads = inputs_of(body), Controls.of("/api/embed", body).unload
        tokens = sum(len(text.split()) for text in texts)
        request = Request(_model(body), ((0, tokens),) if texts else (), unloads=unloads)
        await self._send(request)[1].wait()
        counts = {"prompt_eval_count": tokens, **_durations(request)} if texts else {}
        return web.json_response({"model": body["model"], "embeddings": [*map(vector_of, texts)], **counts})

    async def _generate(self, http: web.Request, body: Body) -> web.StreamResponse:
        words = [word for message in messages_of(body) for word in message["content"].split()]
        controls = Controls.of(http.path, body)
        wire = OllamaWire(body, PROFILES[self._profile], chat=http.path == "/api/chat")
        if not words and controls.unload:
            self._clock.catch_up()
            self.simulated.unload(_model(body))
            return web.json_response(wire.empty("unload"))
        output = controls.options.get("num_predict", _USUAL_OUTPUT) if words else 0
        request = Request(_model(body), _prompt(words), output, unloads=controls.unload)
        started, done = self._send(request)
        # The answer repeats the prompt's last word, so that it extends the last segment.
        word = f"{words[-1]} " if words else ""
        if not (words and body.get("stream", True)):
            await done.wait()
            return web.json_response(
                self._ending(wire, request, word * output) if words else wire.empty("load")
            )
        await started.wait()
        response = web.StreamResponse(headers={"Content-Type": wire.content_type})
        await response.prepare(http)
        await response.write(wire.token(word))
        await done.wait()
        last = json.dumps(self._ending(wire, request, "")).encode()
        await response.write_eof(wire.token(word * (output - 1)) + last + b"\n")
        return response

    def _ending(self, wire: OllamaWire, request: Request, text: str) -> Body:
        counts = {"prompt_eval_count": request.tokens, "eval_count": request.output}
        if self.simulated.profile.reports_cached:
            counts["prompt_eval_cached_count"] = request.cached
        work = _durations(request, prompt_eval=request.prompt_seconds, eval=request.output_seconds)
        ending: Body = json.loads(wire.token(text))
        return ending | {"done": True, "done_reason": "stop"} | counts | work


def _model(body: Body) -> str:
    return str(body["model"]).removesuffix(":latest")


def _prompt(words: Sequence[str]) -> Prompt:
    """Each run of one word is a segment."""
    return tuple((zlib.crc32(word.encode()), len([*run])) for word, run in itertools.groupby(words))


def _durations(request: Request, **more: float) -> dict[str, int]:
    seconds = {"total": request.total_seconds, "load": request.load_seconds, **more}
    return {f"{name}_duration": round(value * 1e9) for name, value in seconds.items()}
