"""What a request asks of the model, and how many tokens that is."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

IMAGE_TOKENS = 768
_PER_MESSAGE = 5
_PER_PROMPT = 3
_PER_INPUT = 2
# A short word is a token, and so is each digit, sign and character outside ASCII.
TOKEN = re.compile(r" ?[A-Za-z]{1,6}|.", re.DOTALL)

Body = dict[str, Any]


def count_tokens(prompt: str | Body) -> int:
    """The tokens of a text, or of a whole request with its tools, images and template."""
    if isinstance(prompt, str):
        return len(TOKEN.findall(prompt))
    if "input" in prompt:
        return sum(map(input_tokens, inputs_of(prompt)))
    return prompt_tokens(prompt, messages_of(prompt))


def prompt_tokens(body: Body, messages: Sequence[Body]) -> int:
    """The tokens of the request, if it had only these of its messages."""
    return _PER_PROMPT + _json_tokens(body.get("tools")) + sum(map(message_tokens, messages))


def input_tokens(text: str) -> int:
    return _PER_INPUT + count_tokens(text)


def message_tokens(message: Body) -> int:
    texts = _text_of(message) + (message.get("thinking") or "")
    calls = _json_tokens(message.get("tool_calls"))
    return _PER_MESSAGE + count_tokens(texts) + calls + IMAGE_TOKENS * images_in(message)


def images_in(message: Body) -> int:
    return len(message.get("images") or ()) + sum("image_url" in part for part in _parts(message))


def messages_of(body: Body) -> list[Body]:
    """A chat's messages, or the ones that a template makes of a plain prompt."""
    if not body.get("prompt"):
        return body.get("messages") or []
    system = [{"role": "system", "content": body["system"]}] if body.get("system") else []
    content = body["prompt"] + (body.get("suffix") or "")
    return [*system, {"role": "user", "content": content, "images": body.get("images")}]


def inputs_of(body: Body) -> list[str]:
    """The texts of an embedding request."""
    given = body.get("input") or body.get("prompt") or []
    return [given] if isinstance(given, str) else given


def is_check(path: str, raw: bytes) -> bool:
    """Whether this is the minimal request with which the gateway checks a server."""
    if b'"Hi"' not in raw or not raw.startswith(b"{"):
        return False
    body = json.loads(raw)
    if "embed" in path:
        return body.get("input") in ("Hi", ["Hi"])
    return body.get("messages") == [{"role": "user", "content": "Hi"}]


@dataclass(frozen=True)
class Controls:
    """The fields that say how to run a request. /v1 has none of them but the answer's limit."""

    options: Body
    truncate: bool = True
    shift: bool = True
    unload: bool = False

    @classmethod
    def of(cls, path: str, body: Body) -> "Controls":
        if "/v1/" in path:
            return cls({"num_predict": body.get("max_tokens")})
        return cls(
            options=body.get("options") or {},
            truncate=body.get("truncate") is not False,
            shift=body.get("shift") is not False or "embed" in path,
            unload=body.get("keep_alive") in (0, "0", "0s"),
        )


def _parts(message: Body) -> list[Body]:
    content = message.get("content")
    return content if isinstance(content, list) else [{"text": content or ""}]


def _text_of(message: Body) -> str:
    return "".join(part.get("text", "") for part in _parts(message))


def _json_tokens(value: object) -> int:
    return count_tokens(json.dumps(value, separators=(",", ":"), ensure_ascii=False)) if value else 0
