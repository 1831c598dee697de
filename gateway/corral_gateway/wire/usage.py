"""How many tokens a request used: the server's count, or else an estimate. This is the only estimator."""

import re
from collections.abc import Iterator

import msgspec

from corral_gateway.wire import attachments
from corral_gateway.wire.body import ESCAPED_MARK, TRAILING_CHARACTERS
from corral_gateway.wire.slices import (
    OMISSION,
    SLICE_BYTES,
    WHOLE_COPY_BYTES,
    Buffer,
    abridged,
    json_slices,
    written,
)
from corral_gateway.wire.texts import first_texts

BYTES_PER_TOKEN = 4
TOKENS_PER_ATTACHMENT = 768
# Servers stream a token at a time, and few tokens are longer. A tool call or a plain reply is many.
_LONGEST_TOKEN = 12  # bytes
# Ollama gives up on an answer, with no end marker, once a token has repeated more often than this.
_REPEAT_LIMIT = 30
_MOST_NANOSECONDS = 24 * 3600 * 10**9

_UNICODE_ESCAPE = re.compile(rb"\\u")
# Runs of the escapes that are not simply one backslash before one byte.
_UNUSUAL_ESCAPES = re.compile(rb"\\(?:\\|u\w{4})(?:\\\\|\\u\w{4})*+")
# A long prompt's digits are counted in samples. A prime step does not keep hitting one column of a table.
_SAMPLE_BYTES, _SAMPLE_STEP = 256, 3067
_OMITTED_BYTES = SLICE_BYTES - len(OMISSION)

_decode_text = msgspec.json.Decoder(str).decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


def text_tokens(text: str) -> int:
    """The estimated tokens of plain text."""
    return _tokens(_utf8_size(text))


def estimate_tokens(prompt: bytes) -> int:
    """The estimated tokens of a prompt, which is JSON values in a row, with `"images":` before that field's.

    Neither escapes nor white space between JSON's tokens change it. An attachment counts as a fixed amount.
    """
    size = attached = 0
    json = abridged(prompt)
    is_abridged = len(json) < len(prompt)
    for value in _compact_values(json):
        size += _unescaped_size(value, is_abridged)
        if value.startswith(b"[{") and value.find(b"[", 1) > 0:  # each attachment is in an inner list
            found = attachments.in_messages(value)
        elif value.startswith(b":"):
            found = attachments.in_images(value[1:])
        else:
            continue
        for count, encoded in found:
            attached += count
            size -= _unescaped_size(encoded, is_abridged)
    return _tokens(size) + attached * TOKENS_PER_ATTACHMENT


def with_digits(prompt: bytes, estimate: int) -> int:
    """A prompt's estimate with a token for each digit, as many tokenizers have it."""
    # The digits of attachments and of \uXXXX escapes are not text.
    if 2 * BYTES_PER_TOKEN * estimate < len(prompt):
        return estimate
    if len(prompt) <= SLICE_BYTES:
        digits = _digits(prompt)
    else:
        step = _SAMPLE_STEP * (len(prompt) // WHOLE_COPY_BYTES + 1)
        sample = b"".join([prompt[at : at + _SAMPLE_BYTES] for at in range(0, len(prompt), step)])
        digits = _digits(sample) * len(prompt) // len(sample)
    return estimate + digits - _tokens(digits)


def longest_input(inputs: bytes) -> int:
    """The estimated tokens of the longest text of an embedding request, among its first."""
    try:
        longest = bytes(max(first_texts(inputs)[0], key=len))
    except ValueError:
        longest = inputs
    return with_digits(longest, estimate_tokens(longest))


def _digits(json: bytes) -> int:
    digits = len(json) - len(json.translate(None, b"0123456789"))
    return max(digits - 4 * len(_UNICODE_ESCAPE.findall(json)), 0) if json.find(b"\\") >= 0 else digits


def _tokens(size: int) -> int:
    return -(-size // BYTES_PER_TOKEN)


def _utf8_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-8", "surrogatepass"))


def _compact_values(prompt: bytes) -> list[bytes]:
    """Each JSON value, with no white space, and in lower case, as Ollama matches keys without case.

    A value that follows a key keeps the colon. What is not JSON stays as it is.
    """
    values: list[bytes] = []
    colon = b""
    rest: bytes | memoryview = prompt
    while rest:
        try:
            return [*values, colon + _compact(rest)]
        except (msgspec.DecodeError, RecursionError) as error:
            if (trailing := TRAILING_CHARACTERS.search(str(error))) is None:
                return [*values, colon + rest]
        rest, end = memoryview(rest), int(trailing[1]) - 1
        values.append(colon + _compact(rest[:end]))
        colon = b":" if rest[end] == ord(":") else b""
        rest = rest[end + len(colon) :]
    return values


def _compact(json: bytes | memoryview) -> bytes:
    if len(json) < WHOLE_COPY_BYTES:
        return msgspec.json.format(json, indent=-1).lower()
    value = _decode_raw(json)  # which raises the same errors
    return written(_compact_slices(value), len(value))


def _compact_slices(json: Buffer) -> Iterator[bytes]:
    """Valid JSON in lower case, with no white space outside its strings.

    An escaped quote or backslash becomes a slash, which counts the same. Then each quote bounds a string.
    """
    in_string = False
    for piece in json_slices(json):
        parts = ESCAPED_MARK.sub(b"/", piece).lower().split(b'"')
        if outside := parts[in_string::2]:
            parts[in_string::2] = b'"'.join(outside).translate(None, b" \t\r\n").split(b'"')
        in_string ^= len(parts) % 2 == 0
        yield b'"'.join(parts)


def _unescaped_size(json: bytes, is_abridged: bool) -> int:
    """The size of compact JSON with each escape as UTF-8, and with what `abridged` has left out."""
    size = json.count(OMISSION) * _OMITTED_BYTES if is_abridged else 0
    if json.find(b"\\") < 0:
        return size + len(json)
    if len(json) <= SLICE_BYTES:
        return size + _slice_size(json)
    return size + sum(map(_slice_size, json_slices(json)))


def _slice_size(json: bytes) -> int:
    """Most escapes only lose their backslash. The others are decoded together, to correct that count."""
    size = len(json.replace(b"\\", b""))
    if escapes := b"".join(_UNUSUAL_ESCAPES.findall(json)):
        try:
            size += _utf8_size(_decode_text(b'"%s"' % escapes)) - len(escapes) + escapes.count(b"\\")
        except ValueError:
            return len(json)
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
