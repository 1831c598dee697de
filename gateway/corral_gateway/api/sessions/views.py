"""Stored chats as the API shows them."""

from collections.abc import Sequence
from datetime import UTC, datetime

from corral_gateway.api.sessions.records import Chat, Message
from corral_gateway.api.sessions.schemas import Context, Session, SessionHead, SessionMessage


def context(chat: Chat) -> Context:
    percent = round(100 * chat.tokens / chat.limit, 1) if chat.limit else 0
    return Context(tokens=chat.tokens, limit=chat.limit, percent=percent, compactions=chat.compactions)


def head(chat: Chat) -> SessionHead:
    return SessionHead(
        session_id=chat.id,
        title=chat.title,
        model=chat.model,
        context=context(chat),
        created_at=_time(chat.created_at),
        updated_at=_time(chat.updated_at),
    )


def session(chat: Chat, messages: Sequence[Message]) -> Session:
    # A turn may have ended since the chat was read.
    shown = [
        SessionMessage.model_validate(message, from_attributes=True) for message in messages[: chat.length]
    ]
    return Session(**dict(head(chat)), system=chat.system, summary=chat.summary, messages=shown)


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
