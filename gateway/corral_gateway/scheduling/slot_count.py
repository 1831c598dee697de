"""How many requests for one model a server runs at once. No API tells, so it is found by trying."""

import math
from collections import deque
from collections.abc import Iterable

from corral_gateway.scheduling.prompt_cache import Slot

_MOST = 256
_PAUSE_AFTER_WAIT = 30.0
_LONGEST_PAUSE = 600.0
_WAITS_TO_LOWER = 3


class SlotCount:
    """A declared number of slots, or else the most requests that were seen to overlap.

    A request beyond that number is a trial. If the server has no slot for it, it only waits there.
    """

    __slots__ = (
        "_pause",
        "_peak",
        "_spans",
        "_tried_at",
        "_waits",
        "ahead",
        "declared",
        "doubt",
        "is_limit",
        "seen",
        "split",
        "trials",
        "try_at",
    )

    def __init__(self) -> None:
        self.declared: int | None = None
        self.ahead = 0  # short requests that may wait in the server, which prepares each before its slot
        self.split = 1  # how many gateways divide the slots without talking
        self.seen = 1
        self.doubt = 0.8  # the chance that the next trial fails; Ollama's default is one slot
        self.is_limit = False  # a further request has had to wait
        self.trials: set[Slot] = set()  # of the requests beyond `count`, also those that were sent `ahead`
        self.try_at = self._tried_at = -math.inf
        self._pause = 0.5
        self._spans: deque[tuple[float, float]] = deque()  # in which recent requests were surely at work
        self._waits = self._peak = 0  # requests that waited in a slot we believed in, and the overlap since

    @property
    def count(self) -> int:
        """The slots that this gateway may fill."""
        return math.ceil((self.declared or self.seen) / self.split)

    @property
    def limit(self) -> int:
        """The most requests that may be there: `count`, and those that were sent beyond it."""
        return self.count + (min(len(self.trials), self.ahead) if self.ahead else len(self.trials))

    @property
    def is_learned(self) -> bool:
        return self.declared is None and self.split == 1

    def may_try(self, now: float) -> bool:
        """Whether one more request may be sent. Large counts are tried a quarter at a time."""
        return (
            now >= self.try_at
            and self.is_learned
            and len(self.trials) < min(max(1, self.seen // 4), _MOST - self.seen)
        )

    def was_tried(self, since: float) -> bool:
        """Whether a trial has been under way since then."""
        return bool(self.trials) or since <= self._tried_at

    def note_overlap(self, count: int) -> None:
        self._peak = max(self._peak, count)
        if count >= self.seen:
            self._waits = 0
        if count > self.seen:
            self.seen, self.is_limit, self.try_at, self._pause = min(count, _MOST), False, -math.inf, 0.5
            self.doubt = 0.3
            self.trials.clear()

    def note_peers_count(self, count: int) -> None:
        """Takes a larger count. If it contradicts a wait that was seen, one more wait takes it back.

        Or two gateways would lower their counts in turn, and each would raise the other's again.
        """
        own, was_limit = self.seen, self.is_limit
        self.note_overlap(count)
        if was_limit:
            self._peak, self._waits = own, _WAITS_TO_LOWER - 1

    def note_span(self, start: float, end: float) -> None:
        """Takes the time for which a finished request was at work, which also serves for plain replies."""
        spans = self._spans
        spans.append((start, end))
        while len(spans) > 3 * self.seen + 3:
            spans.popleft()
        if self._waits or self.was_tried(start):
            self.note_overlap(_most_at_once(span for span in spans if span[1] > start))

    def note_end(self, slot: Slot, now: float, *, waited: bool, began_at_once: bool) -> None:
        """Takes the end of a request, and whether it surely waited inside the server, or surely did not."""
        if slot in self.trials:
            self.trials.remove(slot)
            if waited:
                pause = max(4 * self._pause, _PAUSE_AFTER_WAIT)
            elif began_at_once and self.seen > 1 and not self.is_limit:
                # It took a slot that was just freed. That is common among several, and shows no limit.
                pause = self._pause
            else:
                pause = 2 * self._pause
            self._pause, self._tried_at = min(pause, _LONGEST_PAUSE), now
            self.try_at, self.is_limit = now + self._pause, self.is_limit or waited
            self.doubt = 1.0 if waited else (1 + self.doubt) / 2
        elif waited and self.seen > 1 and not self.was_tried(slot.began):
            self._peak = self._peak if self._waits else 1
            self._waits += 1
            if self._waits >= _WAITS_TO_LOWER:
                self.seen, self.is_limit, self._waits = self._peak, True, 0
                self.try_at, self.doubt = now + _PAUSE_AFTER_WAIT, 1.0

    def follow(self, other: "SlotCount") -> None:
        """Takes the count of another model on this server, as OLLAMA_NUM_PARALLEL holds for all."""
        if self.is_limit or other.seen < self.seen or (other.seen == self.seen and not other.is_limit):
            return
        if other.seen > self.seen:
            self.trials.clear()
        self.seen, self.doubt, self.try_at, self._pause = other.seen, other.doubt, other.try_at, other._pause

    def try_again(self) -> None:
        """Ends the pause between trials, as a server that was down may have other settings now."""
        self.try_at, self._pause = -math.inf, 0.5


def _most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    most = count = 0
    for _, step in sorted(edge for start, end in spans for edge in ((start, 1), (end, -1))):
        count += step
        most = max(most, count)
    return most
