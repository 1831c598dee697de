"""The canned servers behind the gateways, and the manifests that name them."""

import asyncio
import struct
from base64 import b64encode
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache

import msgspec
from msgspec import Raw

from benchmarks.common import manifests
from benchmarks.common.canned import MODEL, compact, http_chunk, probe_replies, whole_reply
from benchmarks.common.canned_server import Handler, answering, listen
from benchmarks.common.replies import REPLIES, Replies, replies_with
from benchmarks.interfaces.inputs import Inputs
from tests.lab.processes import free_port

EMBEDDER, SPREAD_EMBEDDER, CUT_MODEL, FLEET_MODEL = "embedder", "spread-embedder", "cut", "fleet"
CHAT_ALIAS, EMBEDDER_ALIAS, AGENT = "chat-alias", "embedder-alias", "agent"
DIMENSIONS = 768
# A batch is split only if it would take one server some time, so those that share one are this slow.
_SECONDS_PER_TEXT, _LEAST_BATCH_SECONDS = 0.0003, 0.5
_MODELS_PER_SERVER = 10

_replies_with = cache(replies_with)


class _Embedding(msgspec.Struct):
    model: str
    input: list[str] = []
    encoding_format: str = "float"


class Upstream:
    """Each server answers at once and in one write, unless its handler says otherwise."""

    def __init__(self, inputs: Inputs, stack: ExitStack) -> None:
        self._inputs, self._stack = inputs, stack
        self.resources: list[object] = []
        self.pool_size = self._servers = 0
        self.tokens = 1  # of each stream from now on
        self.steps = 0  # the tools that an agent calls before it answers
        self.texts = 1  # of a whole batch
        self.requests = 0  # so far, without probes
        self._vectors = inputs.vectors(61, DIMENSIONS)
        self._encoded = {
            "float": [compact(vector) for vector in self._vectors],
            "base64": [b'"%s"' % b64encode(struct.pack(f"<{DIMENSIONS}f", *v)) for v in self._vectors],
        }
        self._streams: dict[tuple[bytes, int], bytes] = {}

    async def start(self, mcp_url: str) -> str:
        """Gives the URL of the server that answers chats and embeddings in both dialects."""
        url = await self._add(MODEL, self._answer, parallel=1024)
        self.resources.append(manifests.endpoint("openai", url, protocol="OpenAI", parallel=1024))
        await self._add(EMBEDDER, self._answer, parallel=1024)
        await self._add(AGENT + "-model", self._call_tools, parallel=1024)
        for _ in range(4):
            await self._add(SPREAD_EMBEDDER, self._embed_slowly, parallel=1)
            await self._add(CUT_MODEL, self._cut, parallel=1024)
        agent = {"maxSteps": 64, "mcpServers": [{"name": "lab", "url": mcp_url}]}
        self.resources += [
            manifests.route(CHAT_ALIAS, backends=[{"model": MODEL}]),
            manifests.route(EMBEDDER_ALIAS, backends=[{"model": EMBEDDER}]),
            manifests.route(AGENT, backends=[{"model": AGENT + "-model"}], agent=agent),
        ]
        return url

    async def grow(self, size: int) -> None:
        """Adds servers up to that size, and at least one. They share a model, and store a few others."""
        for number in range(self._servers, max(size, self._servers + 1)):
            others = [f"model-{(number + 7 * n) % 50}" for n in range(_MODELS_PER_SERVER - 1)]
            await self._add(FLEET_MODEL, self._answer, others, parallel=1)
        self.pool_size = size

    def vector_of(self, text: str) -> list[float]:
        return self._vectors[len(text) % len(self._vectors)]

    async def _add(self, model: str, handle: Handler, others: Sequence[str] = (), *, parallel: int) -> str:
        def count(transport: asyncio.Transport, path: bytes, body: bytearray) -> None:
            self.requests += 1
            handle(transport, path, body)

        port, models = free_port(), [model, *others]
        probes = probe_replies(models, ["embedding"]) if EMBEDDER in model else probe_replies(models)
        self._stack.callback((await listen(port, count, probes)).close)
        url = f"http://127.0.0.1:{port}"
        self._servers += 1
        self.resources.append(manifests.endpoint(f"{model}-{self._servers}", url, parallel=parallel))
        return url

    def _stream(self, path: bytes, tokens: int) -> bytes:
        """A stream without its end."""
        if (path, tokens) not in self._streams:
            chunks = (_replies_with(token)[path].token for token in self._inputs.tokens(tokens))
            self._streams[path, tokens] = REPLIES[path].opening + b"".join(chunks)
        return self._streams[path, tokens]

    def _answer(self, transport: asyncio.Transport, path: bytes, body: bytearray) -> None:
        def generate(transport: asyncio.Transport, replies: Replies, stream: bool) -> None:
            transport.write(self._stream(path, self.tokens) + replies.closing if stream else replies.whole)

        if b"embed" in path:
            transport.write(self._embeddings(path, msgspec.json.decode(body, type=_Embedding)))
        else:
            answering(generate)(transport, path, body)

    def _embeddings(self, path: bytes, request: _Embedding) -> bytes:
        encoded = self._encoded[request.encoding_format]
        vectors = [Raw(encoded[len(text) % len(encoded)]) for text in request.input]
        tokens = sum(map(len, request.input)) // 4
        reply: dict[str, object]
        if path == b"/api/embed":
            reply = {"model": request.model, "embeddings": vectors, "prompt_eval_count": tokens}
        else:
            data = [{"object": "embedding", "embedding": v, "index": n} for n, v in enumerate(vectors)]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            reply = {"object": "list", "data": data, "model": request.model, "usage": usage}
        return whole_reply(msgspec.json.encode(reply))

    def _embed_slowly(self, transport: asyncio.Transport, path: bytes, body: bytearray) -> None:
        request = msgspec.json.decode(body, type=_Embedding)
        seconds = len(request.input) * max(_SECONDS_PER_TEXT, _LEAST_BATCH_SECONDS / self.texts)
        asyncio.get_running_loop().call_later(seconds, transport.write, self._embeddings(path, request))

    def _cut(self, transport: asyncio.Transport, path: bytes, body: bytearray) -> None:
        """Hangs up halfway through a chat, and gives the other half to the raw prompt that continues it."""

        def generate(transport: asyncio.Transport, replies: Replies, stream: bool) -> None:
            if not stream:
                transport.write(replies.whole)
            elif path == b"/api/chat":
                transport.write(self._stream(path, self.tokens // 2))
                transport.close()
            else:
                transport.write(self._stream(path, self.tokens - self.tokens // 2) + replies.closing)

        if b"_debug_render_only" in body:
            transport.write(whole_reply({"_debug_info": {"rendered_template": "<user>Hi<assistant>"}}))
        else:
            answering(generate)(transport, path, body)

    def _call_tools(self, transport: asyncio.Transport, path: bytes, body: bytearray) -> None:
        request = msgspec.json.decode(body)
        if sum(message["role"] == "tool" for message in request.get("messages", ())) >= self.steps:
            self._answer(transport, path, body)
            return
        function = {"name": request["tools"][0]["function"]["name"], "arguments": {"city": "Oslo"}}
        message = {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}
        line = http_chunk(compact({"model": MODEL, "message": message, "done": False}) + b"\n")
        transport.write(REPLIES[path].opening + line + REPLIES[path].closing)
