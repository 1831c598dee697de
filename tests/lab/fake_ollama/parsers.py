"""What Ollama makes of a model's text. Each request has new parsers, which have not read its prompt."""

import json
from collections.abc import Sequence

from tests.lab.fake_ollama.prompts import Body
from tests.lab.fake_ollama.templates import CLOSING, OPENING


def begun(text: str, tag: str) -> int:
    """Where the text ends in the start of the tag; its length if it does not."""
    starts = range(max(len(text) - len(tag), 0), len(text))
    return next((at for at in starts if tag.startswith(text[at:])), len(text))


class ThinkingParser:
    """Splits thinking from content, and drops the white space after each tag."""

    def __init__(self, prompt: str) -> None:
        self._text = OPENING if prompt.rstrip().endswith(OPENING) else ""
        self._given = (0, 0)

    def add(self, chunk: str) -> tuple[str, str]:
        self._text += chunk
        thinking, content = self._split()
        given, self._given = self._given, (len(thinking), len(content))
        return thinking[given[0] :], content[given[1] :]

    def _split(self) -> tuple[str, str]:
        text = self._text.lstrip()
        if not text.startswith(OPENING):
            return "", "" if OPENING.startswith(text) else self._text
        thinking, closed, content = text.removeprefix(OPENING).lstrip().partition(CLOSING)
        return thinking if closed else thinking[: begun(thinking, CLOSING)], content.lstrip()


class ToolParser:
    """Finds calls after the tag, and drops the other text there. With no tag, a call must come first."""

    def __init__(self, tag: str, tools: Sequence[Body]) -> None:
        self._tag, self._names = tag or "{", [tool["function"]["name"] for tool in tools]
        self._held = ""
        self._is_calling = self._is_over = False
        self._calls = 0

    def add(self, chunk: str) -> tuple[str, list[Body]]:
        if self._is_over:
            return chunk, []
        self._held += chunk
        content = ""
        if not self._is_calling:
            self._is_calling = self._tag in self._held
            at = self._held.index(self._tag) if self._is_calling else begun(self._held, self._tag)
            if self._tag == "{" and self._held[:at].strip():
                return self._give_up(), []
            content, self._held = self._held[:at], self._held[at:]
        if not self._is_calling or (start := self._held.find("{")) < 0:
            return content, []
        try:
            found, end = json.JSONDecoder().raw_decode(self._held, start)
        except ValueError:
            return content, []
        if found.get("name") not in self._names:
            return self._give_up() if self._tag == "{" else content, []
        self._held = self._held[end:]
        function = {"index": self._calls, "name": found["name"], "arguments": found["arguments"]}
        self._calls += 1
        return content, [{"id": f"call_{self._calls:08}", "function": function}]

    def rest(self) -> str:
        """What is sent of the held text when the answer ends."""
        return self._held if self._tag == "{" and not self._calls else ""

    def _give_up(self) -> str:
        held, self._held, self._is_over = self._held, "", True
        return held
