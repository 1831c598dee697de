"""The queries on chats, each within its caller's transaction.

Whatever takes a turn or stores one locks the chat's row first. A turn is stored only while the chat's lease
still names its holder, so one that stalled and lost its lease cannot write over its successor.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import sqlalchemy as sa

from corral_gateway.api.sessions.records import Chat, Message, is_id
from corral_gateway.errors import GatewayError
from corral_gateway.storage.tables import chats, leases, messages


@dataclass(frozen=True)
class Queries:
    connection: sa.Connection
    now: float
    ttl: float | None = None

    def create(self, chat: Chat, first: Sequence[Message]) -> Chat:
        chat = replace(chat, length=len(first), created_at=self.now, updated_at=self.now)
        self.connection.execute(chats.insert(), asdict(chat))
        self.append(chat.id, 0, first)
        return chat

    def get(self, owner: str, id: str, *, lock: bool = False) -> Chat:
        query = chats.select().where(chats.c.id == id, chats.c.owner == owner, self._unexpired())
        row = is_id(id) and self.connection.execute(query.with_for_update() if lock else query).first()
        if not row:
            raise GatewayError(404, "there is no such session")
        return Chat(*row)

    def messages(self, owner: str, id: str, start: int) -> list[Message]:
        self.get(owner, id)
        return self.transcript(id, start)

    def transcript(self, id: str, start: int = 0) -> list[Message]:
        query = messages.select().where(messages.c.chat_id == id, messages.c.position >= start)
        return [
            Message(row.role, row.content, tuple(json.loads(row.tool_calls)), row.tool_name)
            for row in self.connection.execute(query.order_by(messages.c.position))
        ]

    def page(self, owner: str, limit: int, before: tuple[float, str] | None) -> list[Chat]:
        query = chats.select().where(chats.c.owner == owner, self._unexpired())
        if before:
            query = query.where(sa.tuple_(chats.c.created_at, chats.c.id) < before)
        query = query.order_by(chats.c.created_at.desc(), chats.c.id.desc()).limit(limit)
        return [Chat(*row) for row in self.connection.execute(query)]

    def rename(self, owner: str, id: str, title: str) -> Chat:
        return self.change(self.get(owner, id, lock=True), title=title, updated_at=self.now)

    def delete(self, owner: str, id: str) -> None:
        self.get(owner, id, lock=True)
        self.connection.execute(chats.delete().where(chats.c.id == id))

    def acquire(self, owner: str, id: str, holder: str, seconds: float) -> Chat:
        chat = self.get(owner, id, lock=True)
        if not self.clear_expired_lease(id):
            raise GatewayError(409, "this session is in the middle of another turn; send this one after it")
        self.connection.execute(
            leases.insert(), {"chat_id": id, "holder": holder, "until": self.now + seconds}
        )
        return chat

    def clear_expired_lease(self, id: str) -> bool:
        """Deletes the lease of a locked chat if it has expired, and says whether the chat is now free."""
        self.connection.execute(leases.delete().where(leases.c.chat_id == id, leases.c.until <= self.now))
        return self.connection.execute(leases.select().where(leases.c.chat_id == id)).first() is None

    def renew(self, id: str, holder: str, seconds: float) -> None:
        self.connection.execute(
            leases.update().where(_is_lease_of(id, holder)).values(until=self.now + seconds)
        )

    def release(self, id: str, holder: str) -> None:
        self.connection.execute(leases.delete().where(_is_lease_of(id, holder)))

    def commit(
        self, owner: str, id: str, holder: str, new: Sequence[Message], changes: Mapping[str, Any]
    ) -> Chat:
        chat = self.get(owner, id, lock=True)
        if self.connection.execute(leases.select().where(_is_lease_of(id, holder))).first() is None:
            raise GatewayError(409, "this turn stalled and another took its place, so it was not stored")
        self.append(id, chat.length, new)
        return self.change(chat, **{**changes, "length": chat.length + len(new), "updated_at": self.now})

    def append(self, id: str, start: int, new: Sequence[Message]) -> None:
        rows = [
            vars(message)
            | {
                "chat_id": id,
                "position": position,
                "tool_calls": json.dumps(message.tool_calls, ensure_ascii=False),
            }
            for position, message in enumerate(new, start)
        ]
        if rows:
            self.connection.execute(messages.insert(), rows)

    def change(self, chat: Chat, **changes: Any) -> Chat:
        self.connection.execute(chats.update().where(chats.c.id == chat.id), changes)
        return replace(chat, **changes)

    def expire(self, most: int) -> bool:
        """Deletes some expired chats, and says whether there were any."""
        expired = (
            sa.select(chats.c.id).where(~self._unexpired()).limit(most).with_for_update(skip_locked=True)
        )
        ids = self.connection.scalars(expired).all()
        self.connection.execute(chats.delete().where(chats.c.id.in_(ids), ~self._unexpired()))
        return bool(ids)

    def _unexpired(self) -> sa.ColumnElement[bool]:
        if self.ttl is None:
            return sa.true()
        in_turn = sa.exists().where(leases.c.chat_id == chats.c.id, leases.c.until > self.now)
        return ~sa.and_(chats.c.updated_at <= self.now - self.ttl, ~in_turn)


def _is_lease_of(id: str, holder: str) -> sa.ColumnElement[bool]:
    return sa.and_(leases.c.chat_id == id, leases.c.holder == holder)
