"""A model's whole answer to one chat job, and the sink that gathers it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.relay import ExchangeSink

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
        """The answer's tokens without its thinking. Servers count the two as one, so this goes by size."""
        if not self.thinking_bytes:
            return self.completion_tokens
        size = len(self.text.encode())
        return -(-self.completion_tokens * size // (size + self.thinking_bytes))


class CompletionSink(ExchangeSink):
    """Reads the lines of /api/chat, and tells `on_text` each piece of the answer."""

    def __init__(self, exchange: HttpExchange, on_text: OnText | None) -> None:
        super().__init__(exchange)
        self._on_text = on_text
        self._texts: list[str] = []
        self._completion = Completion()

    async def write(self, frames: bytes) -> None:
        completion = self._completion
        for line in filter(None, frames.split(b"\n")):
            content = msgspec.json.decode(line)
            message = content.get("message") or {}
            completion.tool_calls += message.get("tool_calls") or []
            completion.done_reason = content.get("done_reason") or ""
            completion.thinking_bytes += len((message.get("thinking") or "").encode())
            if text := message.get("content"):
                self._texts.append(text)
                if self._on_text is not None:
                    await self._on_text(text)

    def restart(self) -> bool:
        if self._on_text is not None and self._texts:
            return False
        self._texts, self._completion = [], Completion()
        return True

    def completion(self, prompt_tokens: int, completion_tokens: int) -> Completion:
        completion = self._completion
        completion.text = "".join(self._texts)
        completion.prompt_tokens, completion.completion_tokens = prompt_tokens, completion_tokens
        return completion
