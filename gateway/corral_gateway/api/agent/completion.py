"""A model's whole answer to one chat job, and the sink that gathers it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.relay import ExchangeSink

OnText = Callable[[list[str]], Awaitable[None]]  # takes the pieces of an answer that came together


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[Any] | None = None


class _Line(msgspec.Struct, gc=False):
    message: _Message | None = None
    done_reason: str | None = None


_read_lines = msgspec.json.Decoder(_Line).decode_lines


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

    def write_now(self, frames: bytes) -> bool:
        if self._on_text is None:
            self._read(frames)
        return self._on_text is None

    async def write(self, frames: bytes) -> None:
        if (texts := self._read(frames)) and self._on_text is not None:
            await self._on_text(texts)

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

    def _read(self, frames: bytes) -> list[str]:
        """Keeps what these lines hold, and returns their pieces of the answer."""
        completion, texts = self._completion, []
        for line in _read_lines(frames):
            completion.done_reason = line.done_reason or ""
            if (message := line.message) is None:
                continue
            if message.tool_calls:
                completion.tool_calls += message.tool_calls
            if message.thinking:
                completion.thinking_bytes += len(message.thinking.encode())
            if message.content:
                texts.append(message.content)
        self._texts += texts
        return texts
