"""A model as chats and the agent use it: found, measured, and asked through the inference core."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from corral_gateway.api.agent.completion import Completion, CompletionSink, OnText
from corral_gateway.api.sessions import fit
from corral_gateway.api.sessions.choice import default_model, is_embedder
from corral_gateway.api.sessions.records import Message
from corral_gateway.api.sessions.schemas import Usage
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.relay import ExchangeSink
from corral_gateway.inference.core import Inference
from corral_gateway.inference.dispatcher import Dispatcher
from corral_gateway.inference.job import timeouts_of
from corral_gateway.inventory.catalog import ServedModel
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
        # By default Ollama drops old messages to fit a prompt, and again to make room for a long answer.
        # `num_predict` cannot stand in for `shift`: the prompt's tokens are known only afterwards.
        # An OpenAI-style server is sent neither field, and refuses a long prompt by itself.
        fields |= {"model": self.model, "messages": to_wire(messages), "truncate": False, "shift": False}
        exchange, sink = self.exchange, CompletionSink(self.exchange, on_text)
        job = await self.inference.prepare(
            ollama.CHAT, encode(fields), b"", exchange.caller, exchange.upstream_headers, exchange.trace
        )
        outcome = await self.inference.run(job, sink)
        if outcome.error is not None:
            raise (
                TooLong("the input", self.limit)
                if fit.is_context_overflow(outcome.error)
                else _without_body(outcome.error)
            )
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
            await self._context_limit(exchange, model, served_model),
            served_model.route.agent if served_model.route else Agent(),
            thinks=any("thinking" in target.model.capabilities for target in served_model.targets),
        )

    async def _default(self, exchange: HttpExchange) -> str:
        inventory = self._inventory
        await inventory.first_probes()
        routes = inventory.snapshot.routes if inventory.snapshot else ()
        served_models = inventory.served_models_for(exchange.caller)
        if model := default_model(routes, self._configured_default, served_models, exchange.caller):
            return model
        if not any(server.health == "up" for server in inventory.servers):
            raise GatewayError(503, "no server of the pool can be reached", retry_after=2)
        if any(
            target.model.show is None for served_model in served_models for target in served_model.targets
        ):
            raise GatewayError(
                503, "the servers have not yet said which of their models can chat", retry_after=2
            )
        message = "the pool has no chat model that you may use: pull one, or name one in 'model'"
        raise GatewayError(404, message, cause="unknown_model")

    async def _context_limit(self, exchange: HttpExchange, model: str, served_model: ServedModel) -> int:
        """The context that the model really runs with. Finding that out can take a load."""
        up = [target.server for target in served_model.targets if target.server.health == "up"]
        only_openai = bool(up) and not any(server.is_ollama for server in up)  # a load would show nothing
        if self._dispatcher.context_of(served_model) is None and not only_openai:
            await self._load(exchange, model)
            watchers = [
                self._inventory.watcher_of(server) for server in served_model.servers if server.health == "up"
            ]
            await asyncio.gather(*(watcher.probe_now(listing=False) for watcher in watchers if watcher))
        stated = served_model.route.context_length if served_model.route else None
        return self._dispatcher.context_of(served_model) or stated or _ASSUMED_CONTEXT

    async def _load(self, exchange: HttpExchange, model: str) -> None:
        # The load has the next turn's `shift`, as newer Ollama reloads a model when that changes.
        body = encode({"model": model, "messages": [], "shift": False})
        job = await self._inference.prepare(
            ollama.CHAT, body, b"", exchange.caller, exchange.upstream_headers
        )
        outcome = await self._inference.run(job, ExchangeSink(exchange))
        if outcome.error is not None:
            raise _without_body(outcome.error)
        exchange.outcomes.pop()  # it wrote nothing, so it is part of the request's record only if it fails


def _without_body(error: GatewayError) -> GatewayError:
    """A job's error without the server's own body, which is in the dialect of /api/chat."""
    return GatewayError(error.status, error.message, retry_after=error.retry_after, cause=error.cause)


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
