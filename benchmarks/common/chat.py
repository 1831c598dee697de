"""One turn of a chat, as its client sees it."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Self

import aiohttp


class Outcome(Enum):
    COMPLETE = "Complete"
    FAILED = "Failed before a first byte"
    BROKEN = "Visible error after one"
    TRUNCATED = "Silently truncated"
    WRONG = "Ended well, with the wrong text"
    UNANSWERED = "Hung before a first byte"
    STALLED = "Hung after one"


@dataclass
class Turn:
    outcome: Outcome = Outcome.TRUNCATED  # what a stream is that just ends
    first_token: float | None = None  # seconds after the request was sent
    text: str = ""
    tokens: int = 0
    error: str = ""
    pause: float = 0  # the longest silence after the first token, in seconds

    def completed(self) -> Self:
        """The turn itself, for a benchmark in which none may fail."""
        if self.outcome is not Outcome.COMPLETE:
            raise RuntimeError(f"a turn ended as {self.outcome.value!r}: {self.error}")
        return self


def session(headers: Mapping[str, str] | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), headers=headers)


async def chat(
    client: aiohttp.ClientSession,
    url: str,
    model: str,
    messages: Sequence[Mapping[str, str]],
    tokens: int,
    patience: float,
    turn: Turn | None = None,
    stream: bool = True,
) -> Turn:
    """Gives up `patience` seconds after it sent the request. Pass a `turn` to watch it being filled."""
    options = {"num_predict": tokens, "temperature": 0, "seed": 1}
    body = {"model": model, "messages": messages, "options": options, "stream": stream}
    turn, sent = turn or Turn(), time.perf_counter()
    latest = 0.0
    try:
        async with asyncio.timeout(patience), client.post(f"{url}/api/chat", json=body) as response:
            if response.status != 200:
                return Turn(Outcome.FAILED, error=f"{response.status} {await response.text()}")
            async for line in response.content:
                frame = json.loads(line)
                if "error" in frame:
                    raise ValueError(frame["error"])
                now = time.perf_counter()
                turn.first_token = turn.first_token or now - sent
                turn.pause, latest = max(turn.pause, now - (latest or now)), now
                turn.text += frame["message"]["content"]
                if frame["done"]:
                    turn.outcome, turn.tokens = Outcome.COMPLETE, frame.get("eval_count", 0)
    except TimeoutError:
        turn.outcome = Outcome.STALLED if turn.first_token else Outcome.UNANSWERED
    except (aiohttp.ClientError, ValueError) as error:
        turn.outcome, turn.error = Outcome.BROKEN if turn.first_token else Outcome.FAILED, str(error)
    return turn
