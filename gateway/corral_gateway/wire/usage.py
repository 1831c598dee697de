"""How many tokens a request used: the server's count, or else an estimate. This is the only estimator."""

import msgspec

from corral_gateway.wire import attachments
from corral_gateway.wire.body import TRAILING_CHARACTERS
from corral_gateway.wire.texts import first_texts

BYTES_PER_TOKEN = 4
TOKENS_PER_ATTACHMENT = 768
# Servers stream a token at a time, and few tokens are longer. A tool call or a plain reply is many.
_LONGEST_TOKEN = 12  # bytes
# Ollama gives up on an answer, with no end marker, once a token has repeated more often than this.
_REPEAT_LIMIT = 30
_MOST_NANOSECONDS = 24 * 3600 * 10**9

# A \uXXXX escape is 3 bytes of UTF-8, less one for each of these that it starts with. The table
# merges the hex digits that make no difference.
_HEX_RANGES = bytes.maketrans(b"234567" + b"9abcef" + b"ABCEFD", b"111111" + b"888888" + b"88888d")
_SHORTER_ESCAPES = (rb"\u00", rb"\u01", rb"\u000", rb"\u001", rb"\ud8", rb"\udd")


def text_tokens(text: str) -> int:
    """The estimated tokens of plain text."""
    return _tokens(_utf8_size(text))


def estimate_tokens(prompt: bytes) -> int:
    """The estimated tokens of a prompt, which is JSON values in a row, with `"images":` before that field's.

    Neither escapes nor white space between JSON's tokens change it. An attachment counts as a fixed amount.
    """
    size = attached = 0
    for value in _compact_values(prompt):
        size += _unescaped_size(value)
        if value.startswith(b"[{") and value.find(b"[", 1) > 0:  # each attachment is in an inner list
            found = attachments.in_messages(value.lower())  # as Ollama matches keys without case
        elif value.startswith(b":"):
            found = attachments.in_images(value[1:])
        else:
            continue
        for count, encoded in found:
            attached += count
            size -= _unescaped_size(encoded)
    return _tokens(size) + attached * TOKENS_PER_ATTACHMENT


def with_digits(prompt: bytes, estimate: int) -> int:
    """A prompt's estimate with a token for each digit, as many tokenizers have it."""
    # The digits of attachments and of \uXXXX escapes are not text.
    if 2 * BYTES_PER_TOKEN * estimate < len(prompt):
        return estimate
    digits = len(prompt) - len(prompt.translate(None, b"0123456789"))
    if b"\\" in prompt:
        digits = max(digits - 4 * prompt.count(b"\\u"), 0)
    return estimate + digits - _tokens(digits)


def longest_input(inputs: bytes) -> int:
    """The estimated tokens of the longest text of an embedding request, among its first."""
    try:
        longest = bytes(max(first_texts(inputs)[0], key=len))
    except ValueError:
        longest = inputs
    return with_digits(longest, estimate_tokens(longest))


def _tokens(size: int) -> int:
    return -(-size // BYTES_PER_TOKEN)


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def _compact_values(prompt: bytes) -> list[bytes]:
    """Each JSON value, with no white space.

    A value that follows a key keeps the colon. What is not JSON stays as it is.
    """
    values: list[bytes] = []
    colon = b""
    rest: bytes | memoryview = prompt
    while rest:
        try:
            return [*values, colon + msgspec.json.format(rest, indent=-1)]
        except (msgspec.DecodeError, RecursionError) as error:
            if (trailing := TRAILING_CHARACTERS.search(str(error))) is None:
                return [*values, colon + rest]
        rest, end = memoryview(rest), int(trailing[1]) - 1
        values.append(colon + msgspec.json.format(rest[:end], indent=-1))
        colon = b":" if rest[end] == ord(":") else b""
        rest = rest[end + len(colon) :]
    return values


def _unescaped_size(json: bytes) -> int:
    """The size of JSON with each escape as UTF-8. Decoding it could take five times its memory."""
    if json.find(b"\\") < 0:
        return len(json)
    json = json.replace(b"\\\\", b"_")
    size = len(json) - json.count(b"\\")
    if escapes := json.count(b"\\u"):
        size -= 2 * escapes + sum(map(json.translate(_HEX_RANGES).count, _SHORTER_ESCAPES))
    return size


class Usage:
    """The tokens of one reply, filled in while it passes. A count is None unless the server reported it."""

    __slots__ = (
        "_last",
        "_run",
        "cached",
        "completion",
        "durations",
        "estimated_completion",
        "load",
        "pieces",
        "prompt",
        "total_duration",
    )

    def __init__(self) -> None:
        self.prompt: int | None = None
        self.completion: int | None = None
        self.cached: int | None = None  # of the prompt's tokens
        self.durations: tuple[float, float, float] | None = None  # seconds to load, to read and to write
        self.load: float | None = None  # seconds, of an embedding, which has no `durations`
        self.total_duration: float | None = None  # seconds, with any wait inside the server
        self.pieces = 0
        self.estimated_completion = 0
        self._last = ""
        self._run = 0

    def count_output(self, text: str) -> None:
        """Counts one piece of the model's output."""
        if text:
            size = len(text) if text.isascii() else _utf8_size(text)  # saves a call for each token
            self.pieces += 1
            self.estimated_completion += 1 if size <= _LONGEST_TOKEN else _tokens(size)
            text = text.strip()
            self._run = self._run + 1 if text == self._last else 1
            self._last = text

    def count_images(self, number: int) -> None:
        """Counts images that the model drew."""
        self.estimated_completion += number * TOKENS_PER_ATTACHMENT

    def report(self, prompt: int | None, completion: int | None) -> None:
        """Takes the server's counts, unless they are the zeros that some fill in where they have none."""
        if prompt or completion:
            self.prompt, self.completion = prompt, completion

    def report_cached(self, cached: object) -> None:
        """Takes the server's count of cached tokens, if it can be a part of the prompt's count."""
        if type(cached) is int and self.prompt and 0 <= cached <= self.prompt:
            self.cached = cached

    def report_nanoseconds(self, total: int, load: int, prompt: int, output: int) -> None:
        """Takes Ollama's durations, in which 0 is none. If one is absurd, none is trusted."""
        if min(total, load, prompt, output) >= 0 and max(total, load, prompt, output) < _MOST_NANOSECONDS:
            self.total_duration = total / 1e9 or None
            if prompt:
                self.durations = load / 1e9, prompt / 1e9, output / 1e9

    def report_load(self, nanoseconds: int) -> None:
        if 0 < nanoseconds < _MOST_NANOSECONDS:
            self.load = nanoseconds / 1e9

    def fills(self, context: int) -> bool:
        """Whether the server's counts have met the end of this context."""
        return (self.prompt or 0) + (self.completion or 0) >= context - 1

    @property
    def repeating(self) -> bool:
        """Whether the output ends in one token repeated so often that Ollama gives up."""
        return self._run >= _REPEAT_LIMIT
