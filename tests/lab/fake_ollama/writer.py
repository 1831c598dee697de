"""A model whose answer follows from its prompt, so that only the right prompt continues an answer."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from tests.lab.fake_ollama import prompts
from tests.lab.fake_ollama.parsers import begun
from tests.lab.fake_ollama.templates import ASSISTANT, CLOSING, OPENING, THINK, TOOLS, Template

LOST = " I have lost my place."


@dataclass(frozen=True)
class Writer:
    """In `text` and `thought`, each # stands for four letters that depend on all before the answer."""

    text: str = 'Horses # eat hay, 馬は草を食べる 🐎 and "oats".\n\nThey sleep # standing up #'
    thought: str = "Is 1 < 2? Ja, natürlich # it is #\n"
    template: Template = field(default_factory=Template)
    calls: str = ""  # the tool that it calls after its text, if it has tools and no tool's result yet
    gaps: tuple[str, str] = ("\n", "\n\n")  # what it writes after each thinking tag

    @property
    def capabilities(self) -> list[str]:
        return ["completion", "tools", "vision", *(["thinking"] if self.template.opens_thinking else [])]

    def rest(self, prompt: str, images: Sequence[str] = ()) -> str:
        """The answer, less what the prompt has of it. It is LOST if the prompt has anything else there."""
        head, turn, written = prompt.rpartition(ASSISTANT)
        if not turn:
            head, written = prompt, ""
        answer = self.text
        if THINK in head:
            answer = OPENING + self.gaps[0] + self.thought + CLOSING + self.gaps[1] + answer
        if self.calls and TOOLS in head and "<|im_start|>tool\n" not in head:
            answer += self.template.call(self.calls, '{"city": "#"}')
        digest = hashlib.sha256("".join([head, *images]).encode()).digest()
        answer = answer.replace("#", "".join(chr(ord("a") + byte % 26) for byte in digest[:4]))
        return answer.removeprefix(written) if answer.startswith(written) else LOST


def tokenize(text: str) -> list[bytes]:
    """A character of three or four bytes is two tokens."""
    pieces = (piece.encode() for piece in prompts.TOKEN.findall(text))
    return [
        token
        for piece in pieces
        for token in ([piece] if piece.isascii() else [piece[:2], piece[2:]])
        if token
    ]


def token_ids(text: str) -> list[int]:
    return [int.from_bytes(token) for token in tokenize(text)]


def text_of(ids: Sequence[int]) -> str:
    return b"".join(number.to_bytes(8).lstrip(b"\0") for number in ids).decode()


def generate(text: str, limit: int, stops: Sequence[str]) -> tuple[list[str], int, str]:
    """The chunks in which a runner sends this text, the tokens that it counts, and why it ends.

    It holds a token back while that may be the start of a character or of a stop sequence.
    """
    chunks, held, count, reason = [], b"", 0, "stop"
    for token in [*tokenize(text), b""]:  # the last is the token that ends an answer, which counts too
        held, count = held + token, count + 1
        pending = held.decode(errors="ignore")
        if token and count >= limit:
            reason = "length"
            break
        if stop := next((stop for stop in stops if stop in pending), None):
            pending = pending.partition(stop)[0]
            break
        if token and pending.encode() == held and all(begun(pending, stop) == len(pending) for stop in stops):
            chunks.append(pending)
            held = b""
    return [*chunks, pending] if pending else chunks, count, reason
