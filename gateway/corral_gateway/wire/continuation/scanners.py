"""What a server would have looked for in an answer's text, had it seen the whole. Pure."""

from collections.abc import Iterable

_LONGEST_OVERLAP = 256  # characters of a stop sequence that lie before the cut


class SpanningStops:
    """Finds a stop sequence that began before the cut. The server finds those that begin after it."""

    def __init__(self, stops: Iterable[str], sent: str) -> None:
        self._rests = {
            stop[size:]
            for stop in stops
            for size in range(1, min(len(stop), _LONGEST_OVERLAP + 1))
            if sent.endswith(stop[:size])
        }
        self._held = ""
        self.has_matched = False

    @property
    def may_match(self) -> bool:
        return bool(self._rests)

    def feed(self, text: str, *, is_last: bool = False) -> str:
        """The text that is now known to be no part of such a sequence."""
        text, self._held = self._held + text, ""
        if self.has_matched or text.startswith(tuple(self._rests)):
            self.has_matched = True
            return ""
        self._rests = {rest for rest in self._rests if rest.startswith(text)}
        if self._rests and not is_last:
            text, self._held = "", text
        return text


class ThinkingSplitter:
    """Splits text that begins inside thinking, as Ollama does: the tag and the space after it are dropped."""

    def __init__(self, closing_tag: str, *, trims: bool = False) -> None:
        """With `trims`, so is the space before the tag, as by the parsers that are built into Ollama."""
        self._tag, self._trims, self._held = closing_tag, trims, ""
        self.is_thinking = True
        self._has_text = False

    def feed(self, text: str) -> tuple[str, str]:
        """The thinking and the answer's text in the next piece."""
        thinking = ""
        if self.is_thinking:
            thinking, tag, text = (self._held + text).partition(self._tag)
            if not tag:
                sizes = range(len(self._tag) - 1, 0, -1)
                begun = next((self._tag[:n] for n in sizes if thinking.endswith(self._tag[:n])), "")
                known = self._trimmed(thinking.removesuffix(begun))
                self._held = thinking[len(known) :]
                return known, ""
            thinking, self.is_thinking = self._trimmed(thinking), False
        text = text if self._has_text else text.lstrip()
        self._has_text = self._has_text or bool(text)
        return thinking, text

    def _trimmed(self, thinking: str) -> str:
        return thinking.rstrip() if self._trims else thinking
