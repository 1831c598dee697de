"""How the pull of one declared model to one server stands, and when to try it again. Pure.

What is shown changes only a bounded number of times, however long a pull keeps failing.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from corral_pool.store import SILENCE_SECONDS, Progress

FIRST_BACKOFF = 5.0
LONGEST_BACKOFF = 600.0
STALL_SECONDS = 300.0
MOST_CAUSES = 5
# By Ollama's words for them, the failures that only a person can end.
_ADVICE = {
    "pull model manifest: file does not exist": "the registry has no such model or tag; check the spelling",
    "server gave HTTP response to HTTPS client": (
        "the registry speaks plain HTTP; set insecure: true on the model to allow that"
    ),
}
LASTING_CAUSES = frozenset(_ADVICE.values())
_PERCENT_SECONDS = 5.0  # between two figures
_LONGEST_MESSAGE = 300
_QUERY = re.compile(r"\?[^\s\"]+")  # a download's URL may be signed


def backoff(failures: int) -> float:
    """Seconds to wait after this many failures in a row."""
    return min(FIRST_BACKOFF * 2.0 ** min(failures - 1, 32), LONGEST_BACKOFF)


def explained(error: str) -> str:
    return next((advice for words, advice in _ADVICE.items() if words in error), error)


def cause_of(message: str) -> str:
    """An error without its ports, addresses and sizes, so that two of one cause are equal."""
    return re.sub(r"\d+", "", message)


@dataclass(frozen=True)
class Pull:
    """The state of one pull, as status shows it."""

    model: str
    state: Literal["Waiting", "Pulling", "Failed"] = "Waiting"
    percent: int = 0
    message: str = ""


@dataclass
class PullTracker:
    """The progress, failures and backoff of one model's pulls to one server."""

    model: str
    due: float = 0.0
    problem: str = ""  # the last failure that was not the server's own end
    _begun: bool = False
    _failures: int = 0
    _percent: int = 0  # the furthest that any attempt came
    _percent_due: float = 0.0
    _message: str = ""
    _causes: set[str] = field(default_factory=set)
    _failing: bool = False
    _step: str = ""
    _layers: dict[str, Progress] = field(default_factory=dict)

    @property
    def status(self) -> Pull:
        if self._failing:
            return Pull(self.model, "Failed", self._percent, self._message)
        return Pull(self.model, "Pulling" if self._begun else "Waiting", self._percent)

    def begin(self) -> None:
        self._begun, self._step, self._layers = True, "", {}

    def on_progress(self, progress: Progress, now: float) -> float | None:
        """Records progress, and returns the seconds to wait for more. None for a stuck Ollama's repeat."""
        if not progress.digest:
            is_new, self._step = progress.status != self._step, progress.status
            timeout = SILENCE_SECONDS if progress.status.startswith("verifying") else STALL_SECONDS
            return timeout if is_new else None
        before = self._layers.get(progress.digest)
        if before and progress.completed <= before.completed:
            return None
        self._layers[progress.digest] = progress
        if now >= self._percent_due:
            total = sum(layer.total for layer in self._layers.values())
            done = sum(layer.completed for layer in self._layers.values())
            # Never 100: Ollama names a layer only when it comes to it.
            percent = min(done * 10 // max(total, 1), 9) * 10
            if percent > self._percent:
                self._percent, self._percent_due, self._failing = percent, now + _PERCENT_SECONDS, False
                self.problem = ""
        return STALL_SECONDS

    def failed(self, error: str, now: float) -> None:
        self._failures += 1
        self._failing, self.due = True, now + backoff(self._failures)
        message = " ".join(_QUERY.sub("", error).split())[:_LONGEST_MESSAGE]
        if cause_of(message) not in self._causes and len(self._causes) < MOST_CAUSES:
            self._causes.add(cause_of(message))
            self._message = message
