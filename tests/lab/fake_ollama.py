"""An Ollama that fails on request. tests/gateway/test_fake_contract.py holds its wire to the real one."""

import asyncio
import hashlib
import json
import ssl
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

from tests.lab.processes import free_port

PROMPT_TOKENS = 11
_TIME = "2026-01-02T03:04:05Z"


@dataclass
class Script:
    """How the fake answers a request to run a model."""

    tokens: int = 3
    text: Callable[[int], str] = "t{} ".format
    delay: float = 0  # before the first byte
    pause: float = 0  # between tokens
    status: int = 200
    error: str = "scripted failure"
    ending: str = "done"  # or: "cut" the connection, "silent" end with no marker, "error" line, "hang"
    gate: threading.Event | None = None  # the answer goes no further than its first token until this is set

    async def passed_gate(self) -> None:
        while self.gate and not self.gate.is_set():
            await asyncio.sleep(0.01)


@dataclass
class Seen:
    path: str
    headers: Mapping[str, str]
    raw: bytes
    sent_tokens: int = 0
    open: bool = True

    @property
    def body(self) -> dict[str, Any]:
        return json.loads(self.raw)


@dataclass
class FakeOllama:
    models: Sequence[str] = ("m:latest",)
    loaded: Sequence[str] = ()
    version: str = "0.24.0"
    script: Script = field(default_factory=Script)
    scripts: dict[str, Script] = field(default_factory=dict)  # by model, over `script`
    digests: dict[str, str] = field(default_factory=dict)
    frozen: bool = False  # accepts connections and answers nothing, probes included
    tls: ssl.SSLContext | None = None
    # Sees each request first, and may answer in the fake's place.
    intercept: Callable[[web.Request], Awaitable[web.StreamResponse | None]] | None = None
    seen: list[Seen] = field(default_factory=list)
    most_at_once: int = 0
    port: int = field(default_factory=free_port)

    @property
    def url(self) -> str:
        return f"http{'s' if self.tls else ''}://127.0.0.1:{self.port}"

    def start(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        return self

    def stop(self) -> None:
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _listen(self) -> None:
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=self.tls, backlog=1024).start()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        await self._thaw()
        if self.intercept and (response := await self.intercept(request)) is not None:
            return response
        if request.path.endswith("/api/version"):
            return web.json_response({"version": self.version})
        if request.path.endswith("/api/tags"):
            return web.json_response(
                {"models": [self._entry(n) | {"modified_at": _TIME} for n in self.models]}
            )
        if request.path.endswith("/api/ps"):
            running = {"expires_at": "2100-01-01T00:00:00Z", "size_vram": 0, "context_length": 4096}
            return web.json_response({"models": [self._entry(name) | running for name in self.loaded]})
        if request.path.endswith("/api/show"):
            return web.json_response(self._show((await request.json())["model"]))
        seen = Seen(request.path, request.headers.copy(), await request.read())
        self.seen.append(seen)
        self.most_at_once = max(self.most_at_once, sum(other.open for other in self.seen[-256:]))
        try:
            return await self._run(request, seen)
        finally:
            seen.open = False

    async def _thaw(self) -> None:
        while self.frozen:
            await asyncio.sleep(0.05)

    def _entry(self, name: str) -> dict[str, Any]:
        digest = self.digests.get(name) or hashlib.sha256(name.encode()).hexdigest()
        return {"name": name, "model": name, "size": 1000, "digest": digest, "details": {"family": "llama"}}

    def _show(self, name: str) -> dict[str, Any]:
        return {
            "modelfile": f"FROM /models/blobs/sha256-{self._entry(name)['digest']}\n",
            "details": {"family": "llama"},
            "model_info": {"general.architecture": "llama", "llama.context_length": 8192},
            "capabilities": ["embedding" if "embed" in name else "completion"],
            "modified_at": _TIME,
        }

    async def _run(self, request: web.Request, seen: Seen) -> web.StreamResponse:
        body, openai = seen.body, "/v1/" in seen.path
        name = body["model"] if ":" in body["model"] else body["model"] + ":latest"
        script = self.scripts.get(name, self.script)
        await asyncio.sleep(script.delay)
        await self._thaw()
        if name not in self.models:
            return _error(404, f"model '{body['model']}' not found", openai)
        if script.status != 200:
            return _error(script.status, script.error, openai)
        if seen.path.endswith("/api/embed"):
            vectors = {
                "model": body["model"],
                "embeddings": [[0.5, 0.25]],
                "prompt_eval_count": PROMPT_TOKENS,
            }
            return web.json_response(vectors)
        wire = _OpenAIWire(body) if openai else _OllamaWire(body, chat=seen.path.endswith("chat"))
        if not body.get("stream", not openai):
            await asyncio.sleep(script.pause * script.tokens)
            await script.passed_gate()
            return web.json_response(
                wire.plain("".join(map(script.text, range(script.tokens))), script.tokens)
            )
        response = web.StreamResponse(headers={"Content-Type": wire.content_type})
        await response.prepare(request)
        for number in range(script.tokens):
            await response.write(wire.token(script.text(number)))
            seen.sent_tokens += 1
            await asyncio.sleep(script.pause)
            await script.passed_gate()
            await self._thaw()
        if script.ending == "done":
            seen.open = False  # Ollama's slot is free by the time it says so
            for frame in wire.done(script.tokens):
                await response.write(frame)
        elif script.ending == "error":
            await response.write(wire.error(script.error))
        elif script.ending == "cut" and request.transport:
            request.transport.close()
        elif script.ending == "hang":
            await asyncio.Event().wait()
        return response


def _error(status: int, message: str, openai: bool) -> web.Response:
    kind = {400: "invalid_request_error", 404: "not_found_error"}.get(status, "api_error")
    error = {"message": message, "type": kind, "param": None, "code": None} if openai else message
    return web.json_response({"error": error}, status=status)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


@dataclass
class _OllamaWire:
    body: dict[str, Any]
    chat: bool
    content_type = "application/x-ndjson"

    def _line(self, text: str) -> dict[str, Any]:
        content = {"message": {"role": "assistant", "content": text}} if self.chat else {"response": text}
        return {"model": self.body["model"], "created_at": _TIME, **content, "done": False}

    def plain(self, text: str, tokens: int) -> dict[str, Any]:
        counts = {"prompt_eval_count": PROMPT_TOKENS, "eval_count": tokens}
        return self._line(text) | {"done": True, "done_reason": "stop", **counts}

    def token(self, text: str) -> bytes:
        return _json(self._line(text)) + b"\n"

    def done(self, tokens: int) -> Iterator[bytes]:
        yield _json(self.plain("", tokens)) + b"\n"

    def error(self, message: str) -> bytes:
        return _json({"error": message}) + b"\n"


@dataclass
class _OpenAIWire:
    body: dict[str, Any]
    content_type = "text/event-stream"

    def _chunk(self, choices: list[Any], **more: Any) -> dict[str, Any]:
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1}
        return {**head, "model": self.body["model"], "choices": choices, **more}

    def _event(self, text: str, finish: str | None = None, **more: Any) -> bytes:
        choice = {"index": 0, "delta": {"role": "assistant", "content": text}, "finish_reason": finish}
        return b"data: %s\n\n" % _json(self._chunk([choice], **more))

    def _usage(self, tokens: int) -> dict[str, int]:
        return {
            "prompt_tokens": PROMPT_TOKENS,
            "completion_tokens": tokens,
            "total_tokens": PROMPT_TOKENS + tokens,
        }

    def plain(self, text: str, tokens: int) -> dict[str, Any]:
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return self._chunk([choice], object="chat.completion", usage=self._usage(tokens))

    def token(self, text: str) -> bytes:
        return self._event(text)

    def done(self, tokens: int) -> Iterator[bytes]:
        yield self._event("", "stop")
        if self.body.get("stream_options", {}).get("include_usage"):
            yield b"data: %s\n\n" % _json(self._chunk([], usage=self._usage(tokens)))
        yield b"data: [DONE]\n\n"

    def error(self, message: str) -> bytes:
        return self._event("", model="")
