"""The fake's HTTP server."""

import asyncio
import hashlib
import ssl
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from aiohttp import web

from tests.lab.fake_ollama import faults, media, prompts, replies
from tests.lab.fake_ollama.blobs import Blobs
from tests.lab.fake_ollama.context import Context
from tests.lab.fake_ollama.generation import Generation
from tests.lab.fake_ollama.profiles import OPTIONAL_ROUTES, PROFILES
from tests.lab.fake_ollama.prompts import Body, Controls
from tests.lab.fake_ollama.replies import TIME, OllamaWire, OpenAIWire, Refusal, Usage
from tests.lab.fake_ollama.runners import Runners
from tests.lab.fake_ollama.script import PROMPT_TOKENS, Script, Seen, passed
from tests.lab.fake_ollama.slots import Slots
from tests.lab.fake_ollama.writer import Writer
from tests.lab.processes import free_port

_CONTEXT = 4096  # of a fake that has no runners


@dataclass
class FakeOllama:
    default_profile: ClassVar[str] = "0.24"

    models: Sequence[str] = ("m:latest",)
    loaded: Sequence[str] = ()  # always; or with `runners`, at the start
    profile: str = field(default_factory=lambda: FakeOllama.default_profile)  # a key of PROFILES
    version: str = ""  # over the profile's
    runners: Runners | None = None  # with these it loads models, counts prompts and has a context
    slots: Slots | None = None  # with these, requests beyond them wait, and replies have durations
    script: Script = field(default_factory=Script)
    scripts: dict[str, Script] = field(default_factory=dict)  # by model, over `script`
    script_for: Callable[[Body], Script | None] | None = None  # by the request's body, over `scripts`
    # By model. On /api/chat and /api/generate these read the prompt, and a script gives only their faults.
    writers: dict[str, Writer] = field(default_factory=dict)
    renders: bool = True  # or else it ignores `_debug_render_only`, as it always does with no writer
    digests: dict[str, str] = field(default_factory=dict)
    # By model. A new Ollama lists a name once more for each, as when it holds it for several kinds of runner.
    more_digests: dict[str, Sequence[str]] = field(default_factory=dict)
    capabilities: dict[str, Sequence[str]] = field(default_factory=dict)  # by model, over what its name says
    blobs: Blobs = field(default_factory=Blobs)
    frozen: bool = False  # accepts connections and answers nothing, probes included
    tls: ssl.SSLContext | None = None
    # Sees each request first, and may answer in the fake's place.
    intercept: Callable[[web.Request], Awaitable[web.StreamResponse | None]] | None = None
    seen: list[Seen] = field(default_factory=list)
    checks: list[Seen] = field(default_factory=list)  # the gateway's minimal requests, which `seen` omits
    most_at_once: int = 0
    port: int = field(default_factory=free_port)
    host: str = "127.0.0.1"

    def __post_init__(self) -> None:
        self._profile = PROFILES[self.profile]
        self.version = self.version or self._profile.version
        if self.runners:
            default = self.runners.needed_for(Controls({}), self._profile)
            self.runners.loaded.update(dict.fromkeys(self.loaded, default))

    @property
    def url(self) -> str:
        return f"http{'s' if self.tls else ''}://{self.host}:{self.port}"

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
        await web.TCPSite(self._runner, self.host, self.port, ssl_context=self.tls, backlog=1024).start()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        await self._thaw()
        if self.intercept and (response := await self.intercept(request)) is not None:
            return response
        if request.path.endswith("/api/version"):
            return web.json_response({"version": self.version})
        if request.path.endswith("/api/tags"):
            return web.json_response(
                {"models": [entry for name in self.models for entry in self._stored(name)]}
            )
        if request.path.endswith("/v1/models"):
            model = {"object": "model", "created": 1, "owned_by": "library"}
            return web.json_response({"object": "list", "data": [model | {"id": n} for n in self.models]})
        if request.path.endswith("/api/ps"):
            return web.json_response({"models": await self._running()})
        if request.path.endswith("/api/show"):
            return web.json_response(self._show((await request.json())["model"]))
        if "/api/blobs/" in request.path:
            return await self.blobs.answer(request)
        seen = Seen(request.path, request.headers.copy(), await request.read())
        (self.checks if prompts.is_check(seen.path, seen.raw) else self.seen).append(seen)
        self.most_at_once = max(self.most_at_once, sum(other.open for other in self.seen[-256:]))
        try:
            return await self._run(request, seen)
        except Refusal as refusal:
            return refusal.response(seen.path)
        finally:
            seen.open = False

    async def _thaw(self) -> None:
        while self.frozen:
            await asyncio.sleep(0.05)

    def _entry(self, name: str) -> Body:
        digest = self.digests.get(name) or hashlib.sha256(name.encode()).hexdigest()
        return {"name": name, "model": name, "size": 1000, "digest": digest, "details": {"family": "llama"}}

    def _stored(self, name: str) -> list[Body]:
        entry = self._entry(name) | {"modified_at": TIME}
        if self._profile.new:
            entry["capabilities"] = self._show(name)["capabilities"]
            entry["details"]["context_length"] = self._trained()
        return [entry, *(entry | {"digest": digest} for digest in self.more_digests.get(name, ()))]

    def _trained(self) -> int:
        return (self.runners or Runners).trained

    async def _running(self) -> list[Body]:
        expiry = {"expires_at": "2100-01-01T00:00:00Z"}
        runners = self.runners
        if not runners:
            memory = {"size_vram": 0, "context_length": _CONTEXT}
            return [self._entry(name) | expiry | memory for name in self.loaded]
        while self._profile.new and runners.loading:
            await asyncio.sleep(0.01)
        return [self._entry(name) | expiry | runners.memory(name) for name in runners.loaded]

    def _show(self, name: str) -> Body:
        writer = self.writers.get(name if ":" in name else f"{name}:latest")
        written = {"template": writer.template.source, "capabilities": writer.capabilities} if writer else {}
        return {
            "modelfile": f"FROM /models/blobs/sha256-{self._entry(name)['digest']}\n",
            "details": {"family": "llama"},
            "model_info": {"general.architecture": "llama", "llama.context_length": self._trained()},
            "capabilities": self.capabilities.get(name, ["embedding" if "embed" in name else "completion"]),
            "modified_at": TIME,
        } | written

    async def _run(self, request: web.Request, seen: Seen) -> web.StreamResponse:
        is_optional = seen.path.endswith(OPTIONAL_ROUTES)
        if is_optional and not seen.path.endswith(self._profile.routes):
            return web.Response(status=404, text="404 page not found")
        body = media.fields_of(seen)
        name = body["model"] if ":" in body["model"] else body["model"] + ":latest"
        script = (self.script_for and self.script_for(body)) or self.scripts.get(name, self.script)
        await asyncio.sleep(0 if self.slots else script.delay)
        await self._thaw()
        if name not in self.models:
            raise Refusal(404, f"model '{body['model']}' not found")
        if is_optional or (
            seen.path.endswith("/api/generate") and "image" in self.capabilities.get(name, ())
        ):
            _raise_scripted(script)
            return await media.answer(request, body, script)
        if not self.runners and self._has_writer(name, seen):
            controls = Controls.of(seen.path, body)
            context = Context(controls.options.get("num_ctx") or _CONTEXT, self._profile, controls)
            return await self._generate(request, seen, script, self.writers[name], context)
        if not self.runners:
            _raise_scripted(script)
            return await self._answer(request, seen, script, Usage(PROMPT_TOKENS, script.tokens))
        controls = Controls.of(seen.path, body)
        try:
            return await self._run_loaded(request, seen, script, self.runners, name, controls)
        finally:
            if controls.unload:
                self.runners.unload(name)

    async def _run_loaded(
        self,
        request: web.Request,
        seen: Seen,
        script: Script,
        runners: Runners,
        name: str,
        controls: Controls,
    ) -> web.StreamResponse:
        body, embeds = seen.body, "embed" in seen.path
        empty = not (prompts.inputs_of(body) if embeds else prompts.messages_of(body))
        wire = OllamaWire(body, self._profile, chat=seen.path.endswith("chat"))
        if empty and controls.unload and not embeds:
            return web.json_response(wire.empty("unload"))
        seen.context = (await runners.get(name, controls, self._profile)).context
        context = Context(seen.context, self._profile, controls)
        if empty:
            _raise_scripted(script)
            return web.json_response(replies.embeddings(seen.path, body, 0) if embeds else wire.empty("load"))
        if self._has_writer(name, seen):
            return await self._generate(request, seen, script, self.writers[name], context)
        read, seen.cut = context.read_inputs(seen.path, body) if embeds else context.read_prompt(body)
        _raise_scripted(script)
        usage, seen.shifted = (Usage(read, 0), False) if embeds else context.answer(read, script.tokens)
        return await self._answer(request, seen, script, usage)

    def _has_writer(self, name: str, seen: Seen) -> bool:
        is_its_route = name in self.writers and seen.path.endswith(("/api/chat", "/api/generate"))
        return is_its_route and bool(prompts.messages_of(seen.body))

    async def _generate(
        self, request: web.Request, seen: Seen, script: Script, writer: Writer, context: Context
    ) -> web.StreamResponse:
        body = seen.body
        generation = Generation(writer, OllamaWire(body, self._profile, seen.path.endswith("chat")), context)
        seen.prompt = generation.prompt
        _raise_scripted(script)
        if self.renders and body.get("_debug_render_only"):
            return web.json_response(generation.rendering())
        parts, usage = generation.run()
        async with self.slots.taken(seen, script.delay) if self.slots else nullcontext(dict) as durations:
            usage = replace(usage, durations=durations)
            if body.get("stream") is False:
                await passed(script.gate)
                return web.json_response(generation.plain(parts, usage))
            lines = [replies.compact(line) + b"\n" for line in generation.lines(parts, usage)]
            return await faults.stream(request, seen, lines, script.fault)

    async def _answer(
        self, request: web.Request, seen: Seen, script: Script, usage: Usage
    ) -> web.StreamResponse:
        if not self.slots:
            return await self._write(request, seen, script, usage)
        async with self.slots.taken(seen, script.delay) as durations:
            return await self._write(request, seen, script, replace(usage, durations=durations))

    async def _write(
        self, request: web.Request, seen: Seen, script: Script, usage: Usage
    ) -> web.StreamResponse:
        body, openai = seen.body, "/v1/" in seen.path
        if "embed" in seen.path:
            return web.json_response(replies.embeddings(seen.path, body, usage.prompt))
        chat = not seen.path.endswith(("/api/generate", "/v1/completions"))
        wire = (OpenAIWire if openai else OllamaWire)(body, self._profile, chat)
        if not body.get("stream", not openai):
            await asyncio.sleep(script.pause * usage.answer)
            await passed(script.gate)
            return web.json_response(wire.plain("".join(map(script.text, range(usage.answer))), usage))
        response = web.StreamResponse(headers={"Content-Type": wire.content_type})
        await response.prepare(request)
        for number in range(usage.answer):
            await response.write(wire.token(script.text(number)))
            seen.sent_tokens += 1
            await asyncio.sleep(script.pause)
            await passed(script.gate)
            await self._thaw()
        if script.ending == "done":
            seen.open = False  # Ollama's slot is free by the time it says so
            for frame in wire.done(usage):
                await response.write(frame)
        elif script.ending == "error":
            await response.write(wire.error(script.error))
        elif script.ending == "cut" and request.transport:
            request.transport.close()
        elif script.ending == "hang":
            await asyncio.Event().wait()
        return response


def _raise_scripted(script: Script) -> None:
    if script.status != 200:
        raise Refusal(script.status, script.error)
