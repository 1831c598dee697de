"""Which slot a simulated runner gives to a prompt, and how much of that prompt it still holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.fleet.prompts import Prompt, shared


@dataclass(frozen=True)
class Profile:
    """What differs between Ollama's releases."""

    kept_tokens: int = 0  # of displaced prompts, in each runner's RAM
    reports_cached: bool = False


# The default of 8 GiB holds 65,536 tokens of an 8B Llama, at 128 KiB each.
PROFILES = {"0.24": Profile(), "0.30": Profile(65_536), "new": Profile(65_536, reports_cached=True)}


@dataclass(eq=False, slots=True)
class Slot:
    prompt: Prompt = ()  # with its answer
    tokens: int = 0
    busy: bool = False
    used_at: float = -1.0


class SlotCache:
    """Ollama 0.24, which holds one prompt in each slot."""

    def take(self, free: Sequence[Slot], prompt: Prompt, tokens: int) -> tuple[Slot, int]:
        """The slot with the longest match, and else the first, whatever it holds. Also the cached tokens."""
        slot = max(free, key=lambda slot: shared(slot.prompt, prompt))
        return slot, shared(slot.prompt, prompt)


class RamCache(SlotCache):
    """Ollama from 0.30, whose llama-server keeps displaced prompts in RAM."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._kept: list[tuple[Prompt, int]] = []  # the oldest first

    def take(self, free: Sequence[Slot], prompt: Prompt, tokens: int) -> tuple[Slot, int]:
        """The slot that matches over a tenth of the prompt, and else the one used longest ago."""
        slot, cached = super().take(free, prompt, tokens)
        if cached <= tokens / 10:
            slot = min(free, key=lambda slot: slot.used_at)
            cached = shared(slot.prompt, prompt)
        elif cached >= slot.tokens / 2:  # a slot that keeps most of its prompt does not turn to RAM
            return slot, cached
        best = None
        for entry in self._kept:
            # A kept prompt is used up by its return, so one that would lose most of itself stays.
            if (match := shared(entry[0], prompt)) > cached and match >= entry[1] / 4:
                best, cached = entry, match
        if best is not None:
            self._kept.remove(best)
        if 0 < slot.tokens <= self._most_tokens:
            self._kept.append((slot.prompt, slot.tokens))
            while sum(size for _, size in self._kept) > self._most_tokens:
                del self._kept[0]
        return slot, cached
