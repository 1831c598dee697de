"""The prompts that a runner has cached: one in each slot, and perhaps those that were displaced from them."""

import math
from bisect import bisect_left
from dataclasses import dataclass

from msgspec import Struct

from corral_gateway.scheduling.prefix import NO_PREFIX, Prefix

USUAL_PAUSE = 20.0  # seconds between the turns of a chat
_MOST_DISPLACED = 128
# This many prompts that are believed lost are tracked, to notice a server that has begun to keep them.
_LOST_TRACKED = 4


class Prompt(Struct, eq=False):
    """A prompt that a server has read, with its answer."""

    prefix: Prefix = NO_PREFIX
    tokens: float = 0.0
    pause: float = USUAL_PAUSE  # seconds that its conversation waited before this turn
    kind: int = 0  # for `Demand.returns`
    ends: float = 0.0  # when its request ended, or is expected to
    offset: float = 0.0  # once it is displaced: the tokens that were displaced before it

    def cached(self, prefix: Prefix, tokens: float) -> float:
        """How many of another prompt's tokens it holds."""
        shared = prefix.shared(self.prefix)
        if not shared:
            return 0.0
        return min(self.tokens, tokens) if shared == self.prefix.size else tokens * shared / prefix.size


@dataclass(slots=True, eq=False)
class Slot:
    """One of a runner's parallel slots."""

    number: int
    prompt: Prompt
    began: float = 0.0
    first_byte: float = math.inf  # of the answer that it is streaming

    def remaining(self, now: float) -> float:
        """The seconds until it is likely to be free. The longer an answer overruns, the longer it goes on."""
        left = self.prompt.ends - now
        return (0.8 * left if left > 0 else -0.4 * left) + 0.1 * (now - self.began)


@dataclass(slots=True)
class CacheSize:
    """How many tokens of displaced prompts a server keeps for a model: between a hit and a miss."""

    least: float = 0.0
    most: float = math.inf
    is_own: bool = False  # until then it follows the server's other models

    def chance(self, depth: float) -> float:
        """That a prompt is still kept, `depth` tokens from the newest. A small one breaks ties."""
        return 1.0 if depth <= self.least else 0.5 if depth <= self.most else 0.02

    def note(self, depth: float, *, hit: bool, is_newest: bool) -> None:
        self.is_own = True
        if hit:
            self.least = max(self.least, depth)
            self.most = max(self.most, 1.5 * depth) if depth > self.most else self.most
        else:
            self.most = 0.0 if is_newest else min(self.most, 0.9 * depth)
            self.least = min(self.least, self.most)

    def follow(self, other: "CacheSize") -> None:
        if other.is_own and not self.is_own:
            self.least, self.most = other.least, other.most


class DisplacedPrompts:
    """The prompts that others have pushed out of a runner's slots, oldest first.

    Their checksums are indexed only once a request begins like one of them, as many are never asked for.
    """

    __slots__ = ("_by_checksum", "_heads", "_indexed", "_tokens", "prompts")

    def __init__(self) -> None:
        self.prompts: list[Prompt] = []
        self._by_checksum: dict[int, list[Prompt]] = {}
        self._indexed = 0  # how many of the oldest prompts are in that
        self._heads: dict[int | None, int] = {}  # how many prompts have each first block
        self._tokens = 0.0

    def depth(self, prompt: Prompt) -> float:
        """The tokens that a server must keep to have this prompt: its own, and those of all newer ones."""
        return self._tokens - prompt.offset

    def kept(self, size: CacheSize, newest: int = _MOST_DISPLACED) -> list[Prompt]:
        """Those of the newest prompts that the server is known to keep."""
        return [prompt for prompt in self.prompts[-newest:] if self.depth(prompt) <= size.least]

    def add(self, prompt: Prompt, size: CacheSize) -> None:
        prompts, head = self.prompts, prompt.prefix.head
        prompt.offset = self._tokens
        self._tokens += prompt.tokens
        prompts.append(prompt)
        self._heads[head] = self._heads.get(head, 0) + 1
        while len(prompts) > _MOST_DISPLACED or (
            len(prompts) > _LOST_TRACKED and self.depth(prompts[_LOST_TRACKED]) > 1.5 * size.most
        ):
            self.remove(prompts[0])

    def remove(self, prompt: Prompt) -> None:
        at = self.prompts.index(prompt)
        for older in self.prompts[:at]:
            older.offset += prompt.tokens
        del self.prompts[at]
        if others := self._heads.pop(prompt.prefix.head) - 1:
            self._heads[prompt.prefix.head] = others
        if at < self._indexed:
            self._indexed -= 1
            for checksum in prompt.prefix.chain:
                holders = self._by_checksum[checksum]
                holders.remove(prompt)
                if not holders:
                    del self._by_checksum[checksum]

    def longest_match(self, prefix: Prefix) -> Prompt | None:
        """The newest of the prompts that share the most with this one."""
        if prefix.head is None or prefix.head not in self._heads:
            return None
        by_checksum, chain = self._by_checksum, prefix.chain
        for prompt in self.prompts[self._indexed :]:
            for checksum in prompt.prefix.chain:
                by_checksum.setdefault(checksum, []).append(prompt)
        self._indexed = len(self.prompts)
        blocks = bisect_left(chain, True, key=lambda checksum: checksum not in by_checksum)
        return by_checksum[chain[blocks - 1]][-1]
