"""A model as chats and the agent use it: found, and asked through the inference core."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from corral_gateway.api.agent.completion import Completion, CompletionSink, OnText
from corral_gateway.api.sessions.choice import declared_default, first_chat_model, is_embedder
from corral_gateway.api.sessions.records import Message
from corral_gateway.api.sessions.schemas import Usage
from corral_gateway.errors import GatewayError, PromptTooLong
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.core import Inference
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import timeouts_of
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.wire import ollama
from corral_gateway.wire.body import encode
from corral_pool.snapshot import Agent

# Ollama's smallest default, for a server that does not tell its context.
_ASSUMED_CONTEXT = 4096


class TooLong(GatewayError):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(400, f"{what} does not fit into the model's context of {limit} tokens")


@dataclass
class ChatModel:
    """One model, as one request uses it. It adds up the tokens of that request."""

    inference: Inference
    exchange: HttpExchange
    model: str
    limit: int
    agent: Agent
    thinks: bool
    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            total_tokens=self.prompt_tokens + self.completion_tokens,
        )

    async def complete(
        self, messages: Sequence[Message], on_text: OnText | None = None, **fields: Any
    ) -> Completion:
        """Runs one job with these fields of /api/chat. Raises its error."""
        # A chat compacts where other clients are cut, whatever its route says.
        fields |= {"model": self.model, "messages": to_wire(messages), "truncate": False}
        exchange, sink = self.exchange, CompletionSink(self.exchange, on_text)
        job = await self.inference.prepare(
            ollama.CHAT, encode(fields), b"", exchange.caller, exchange.upstream_headers, exchange.trace
        )
        outcome = await self.inference.run(job, sink)
        if isinstance(outcome.error, PromptTooLong):
            raise TooLong("the input", outcome.error.limit)
        if outcome.error is not None:
            raise _without_body(outcome.error)
        await sink.write(outcome.tail)
        tokens = outcome.tokens
        completion = sink.completion(tokens.prompt, tokens.completion) if tokens else sink.completion(0, 0)
        self.prompt_tokens += completion.prompt_tokens
        self.completion_tokens += completion.completion_tokens
        return completion


class ChatModels:
    """Gives each request its `ChatModel`."""

    def __init__(
        self,
        inference: Inference,
        inventory: Inventory,
        dispatcher: Dispatcher,
        configured_default: str | None,
    ) -> None:
        self._inference = inference
        self._inventory = inventory
        self._dispatcher = dispatcher
        self._configured_default = configured_default

    async def open(self, exchange: HttpExchange, model: str | None) -> ChatModel:
        model = model or await self._default(exchange)
        served_model = await self._inventory.find(model, exchange.caller)
        if is_embedder(served_model):
            raise GatewayError(400, f"model '{model}' makes embeddings and cannot chat")
        exchange.transport.write_timeout = timeouts_of(served_model).idle
        return ChatModel(
            self._inference,
            exchange,
            model,
            self._dispatcher.context_of(served_model, fallbacks=False) or _ASSUMED_CONTEXT,
            served_model.route.agent if served_model.route else Agent(),
            thinks=any("thinking" in target.model.capabilities for target in served_model.described_by),
        )

    async def _default(self, exchange: HttpExchange) -> str:
        inventory = self._inventory
        await inventory.first_probes()
        routes = inventory.snapshot.routes if inventory.snapshot else ()
        if model := declared_default(routes, self._configured_default, exchange.caller):
            return model
        served_models = inventory.served_models_for(exchange.caller)
        if await inventory.details(served_models):
            served_models = inventory.served_models_for(exchange.caller)
        if model := first_chat_model(served_models):
            return model
        if not any(server.health == "up" for server in inventory.servers):
            raise GatewayError(503, "no server of the pool can be reached", retry_after=2)
        if any(served_model.undescribed for served_model in served_models):
            raise GatewayError(
                503, "the servers have not yet said which of their models can chat", retry_after=2
            )
        message = "the pool has no chat model that you may use: pull one, or name one in 'model'"
        raise GatewayError(404, message, cause="unknown_model")


def _without_body(error: GatewayError) -> GatewayError:
    """A job's error without the server's own body, which is in the dialect of /api/chat."""
    return GatewayError(
        error.status, error.message, retry_after=error.retry_after, cause=error.cause, kind=error.kind
    )


def to_wire(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages as /api/chat takes them. Results follow their calls in order, which gives each its id."""
    wire = []
    calls: Iterator[dict[str, Any]] = iter(())
    for message in messages:
        if message.tool_calls:
            calls = iter(message.tool_calls)
        call_id = next(calls, {}).get("id") if message.role == "tool" else None
        extras = {"tool_calls": message.tool_calls, "tool_name": message.tool_name, "tool_call_id": call_id}
        wire.append(
            {"role": message.role, "content": message.content} | {k: v for k, v in extras.items() if v}
        )
    return wire


def from_wire(message: dict[str, Any]) -> Message:
    calls = tuple(message.get("tool_calls") or ())
    return Message(message["role"], message.get("content") or "", calls, message.get("tool_name") or "")
