"""The records that are stored for a chat."""

import re
import secrets
from dataclasses import dataclass
from typing import Any

_ID = re.compile(r"[0-9a-f]{32}")


def new_id() -> str:
    return secrets.token_hex(16)


def is_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


@dataclass(frozen=True)
class Message:
    role: str  # user, assistant or tool
    content: str
    tool_calls: tuple[dict[str, Any], ...] = ()  # in Ollama's form
    tool_name: str = ""


@dataclass(frozen=True)
class Chat:
    """A chat without its messages.

    The store sets `length` and the two times, which are seconds since 1970 by the database's clock.
    """

    id: str
    owner: str
    title: str = ""
    model: str = ""
    system: str = ""
    summary: str = ""
    summarised: int = 0  # how many leading messages the summary stands for
    length: int = 0  # how many messages are stored
    tokens: int = 0
    limit: int = 0
    compactions: int = 0
    created_at: float = 0.0
    updated_at: float = 0.0
