"""Model calls that the gateway makes for a client, with the same checks, queue and metrics as its own."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import msgspec
from starlette.types import Message

from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.call import Call
from corral_gateway.inference.core import Relay
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.wire import ollama
from corral_gateway.wire.body import encode
from corral_gateway.wire.usage import estimate_tokens

# Ollama's smallest default, for a server that does not tell its context.
ASSUMED_CONTEXT = 4096

OnText = Callable[[str], Awaitable[None]]


@dataclass
class Completion:
    text: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # as Ollama writes them
    done_reason: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    thinking_bytes: int = 0

    @property
    def kept_tokens(self) -> int:
        """Of the answer without its thinking. Servers count the two as one, so this goes by their sizes."""
        if not self.thinking_bytes:
            return self.completion_tokens
        size = len(self.text.encode())
        return -(-self.completion_tokens * size // (size + self.thinking_bytes))


class Models:
    def __init__(self, inventory: Inventory, dispatcher: Dispatcher, relay: Relay) -> None:
        self._inventory = inventory
        self._dispatcher = dispatcher
        self._relay = relay

    async def chat(
        self,
        exchange: HttpExchange,
        model: str,
        messages: Sequence[Mapping[str, Any]],
        on_text: OnText | None = None,
        **fields: Any,
    ) -> Completion:
        """Takes the fields of /api/chat, and raises a Refusal. Cancel it to stop the model."""
        inner = _Exchange(encode({"model": model, "messages": messages, **fields}), on_text)
        call = await self._relay.serve(inner.on_behalf_of(exchange), ollama.CHAT)
        if call.refusal is not None:
            raise GatewayError(
                call.refusal.status, call.refusal.message, retry_after=call.refusal.retry_after
            )
        completion, usage = inner.completion, call.usage
        completion.text = "".join(inner.texts)
        if usage is not None:
            completion.prompt_tokens = usage.prompt or estimate_tokens(call.request.prompt)
            completion.completion_tokens = usage.completion or usage.estimated_completion
        return completion

    async def context_limit(self, exchange: HttpExchange, model: str) -> int:
        """The context that the model really runs with. Finding that out can take a load."""
        served_model = await self._inventory.find(model, exchange.caller)
        up = [target.server for target in served_model.targets if target.server.health == "up"]
        only_openai = bool(up) and not any(server.is_ollama for server in up)  # a load would show nothing
        if self._dispatcher.context_of(served_model) is None and not only_openai:
            await self._load(exchange, model, served_model)
            watchers = [
                self._inventory.watcher_of(t.server) for t in served_model.targets if t.server.health == "up"
            ]
            await asyncio.gather(*(watcher.probe_now(listing=False) for watcher in watchers if watcher))
        stated = served_model.route.context_length if served_model.route else None
        return self._dispatcher.context_of(served_model) or stated or ASSUMED_CONTEXT

    async def _load(self, exchange: HttpExchange, model: str, served_model: ServedModel) -> None:
        # With the `shift` of the turn that follows, as newer Ollama reloads a model when that changes.
        body = encode({"model": model, "messages": [], "shift": False})
        inner = _Exchange(body, None).on_behalf_of(exchange)
        request = ollama.CHAT.read(await inner.read_body(len(body)), b"")
        call = Call(inner, ollama.CHAT, request, served_model, len(body), monotonic())
        try:
            await self._relay.load(call)
        except GatewayError as refusal:
            raise GatewayError(refusal.status, refusal.message, retry_after=refusal.retry_after) from None


def route_of(exchange: HttpExchange) -> str:
    """The path with no id in it, as it becomes a label."""
    route = exchange.scope.get("route")
    return str(route.path) if route else ollama.CHAT.path


class _Exchange:
    """The client's side of one call to the relay, which writes only whole lines."""

    def __init__(self, body: bytes, on_text: OnText | None) -> None:
        self._request: list[Message] = [{"type": "http.request", "body": body}]
        self._on_text = on_text
        self.completion = Completion()
        self.texts: list[str] = []

    def on_behalf_of(self, exchange: HttpExchange) -> HttpExchange:
        inner = HttpExchange({"path": route_of(exchange), "headers": []}, self.receive, self.send)
        inner.caller, inner.upstream_headers, inner.id = (
            exchange.caller,
            exchange.upstream_headers,
            exchange.id,
        )
        inner.reply_headers = (
            exchange.reply_headers
        )  # one list, so that the client sees what is left of its quota
        return inner

    async def receive(self) -> Message:
        if not self._request:
            await asyncio.Event().wait()
        return self._request.pop()

    async def send(self, message: Message) -> None:
        for line in filter(None, message.get("body", b"").split(b"\n")):
            content = msgspec.json.decode(line)
            said = content.get("message") or {}
            self.completion.tool_calls += said.get("tool_calls") or []
            self.completion.done_reason = content.get("done_reason") or ""
            self.completion.thinking_bytes += len((said.get("thinking") or "").encode())
            if text := said.get("content"):
                self.texts.append(text)
                if self._on_text is not None:
                    await self._on_text(text)
