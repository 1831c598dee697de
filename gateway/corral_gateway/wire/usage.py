"""How many tokens a request used: the server's count, or else an estimate."""

import re

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 768
_BASE64_RUN = re.compile(rb'[",][A-Za-z0-9+/\\]{1024,}+')
# Ollama gives up on an answer, with no end marker, once a token has repeated more often than this.
_REPEAT_LIMIT = 30


def estimate_tokens(prompt: bytes) -> int:
    """From the prompt's JSON. An image counts as a fixed amount, not by its encoded length."""
    size, images = len(prompt), 0
    if size > 4096:
        for run in _BASE64_RUN.finditer(prompt):
            size -= run.end() - run.start()
            images += 1
    return -(-size // _BYTES_PER_TOKEN) + images * _TOKENS_PER_IMAGE


class Usage:
    """Filled in while a reply passes. A count stays None unless the server reported it."""

    __slots__ = ("_characters", "_last", "_run", "completion", "durations", "pieces", "prompt")

    def __init__(self) -> None:
        self.prompt: int | None = None
        self.completion: int | None = None
        self.durations: tuple[float, float, float] | None = None  # seconds to load, to read and to write
        self.pieces = 0
        self._characters = 0
        self._last = ""
        self._run = 0

    def saw(self, text: str) -> None:
        if text:
            self.pieces += 1
            self._characters += len(text)
            text = text.strip()
            self._run = self._run + 1 if text == self._last else 1
            self._last = text

    def report(self, prompt: int | None, completion: int | None) -> None:
        """Ollama fills in zeros where it has no count."""
        if prompt or completion:
            self.prompt, self.completion = prompt, completion

    @property
    def repeating(self) -> bool:
        return self._run >= _REPEAT_LIMIT

    @property
    def estimated_completion(self) -> int:
        """A piece is at least one token; a tool call or a plain reply is many."""
        return max(self.pieces, self._characters // (_BYTES_PER_TOKEN + 1))
