"""One model, as one request uses it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from corral_gateway.api.sessions import fit
from corral_gateway.api.sessions.records import Message
from corral_gateway.api.sessions.schemas import Usage
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.inference.models import Completion, Models, OnText
from corral_pool.snapshot import Agent


class TooLong(GatewayError):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(400, f"{what} does not fit into the model's context of {limit} tokens")


@dataclass
class ChatModel:
    models: Models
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

    async def say(
        self, messages: Sequence[Message], on_text: OnText | None = None, **fields: Any
    ) -> Completion:
        # By default Ollama drops old messages to fit a prompt, and again to make room for a long answer.
        # `num_predict` cannot stand in for `shift`: the prompt's tokens are known only afterwards.
        # An OpenAI-style server is sent neither field, and refuses a long prompt by itself.
        fields |= {"truncate": False, "shift": False}
        try:
            said = await self.models.chat(self.exchange, self.model, to_wire(messages), on_text, **fields)
        except GatewayError as refusal:
            if fit.says_too_long(refusal):
                raise TooLong("the input", self.limit) from None
            raise
        self.prompt_tokens += said.prompt_tokens
        self.completion_tokens += said.completion_tokens
        return said


def to_wire(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Results follow their calls in order, which gives each its call's id."""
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
