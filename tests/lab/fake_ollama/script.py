"""What a test tells the fake to answer, and what the fake tells the test that it was asked."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

PROMPT_TOKENS = 11  # what every prompt counts as on a fake that has no runners


@dataclass(frozen=True)
class Fault:
    """After so many lines and then so many bytes, the stream waits for the gate, and `how` happens.

    The connection is `reset` or `closed`; the body is `ended` in good order; the runner has `crashed`;
    the server is `hung`; or it has only `paused`, and goes on.
    """

    how: Literal["reset", "closed", "ended", "crashed", "hung", "paused"] = "closed"
    lines: int = 0
    bytes: int = 0
    gate: threading.Event | None = None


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
    fault: Fault | None = None  # of a Writer's stream; `gate` holds only its plain replies


@dataclass
class Seen:
    path: str
    headers: Mapping[str, str]
    raw: bytes
    sent_tokens: int = 0
    open: bool = True
    arrived: float = field(default_factory=time.monotonic)
    # Only a fake with runners fills in the rest.
    context: int | None = None  # of the runner that took the request
    cut: bool = False  # the model read less than the whole prompt
    shifted: bool = False  # the answer pushed some of the prompt out of the context
    prompt: str | None = None  # as it was rendered for a Writer

    @property
    def body(self) -> dict[str, Any]:
        return json.loads(self.raw)


async def passed(gate: threading.Event | None) -> None:
    while gate and not gate.is_set():
        await asyncio.sleep(0.01)
