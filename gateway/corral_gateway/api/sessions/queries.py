"""The queries on chats, each within its caller's transaction.

Whatever takes a turn or stores one locks the chat's row first. A turn is stored only while the chat's lease
still names its holder, so one that stalled and lost its lease cannot write over its successor.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import sqlalchemy as sa

from corral_gateway.api.sessions.records import Chat, Message, is_id
from corral_gateway.errors import GatewayError
from corral_gateway.storage.tables import chats, leases, messages

# A turn's statements are built once, as building one takes longer than running it.
_IS_CHAT = chats.c.id == sa.bindparam("chat")
_IS_LEASE = leases.c.chat_id == sa.bindparam("chat")
_IS_OWN_LEASE = sa.and_(_IS_LEASE, leases.c.holder == sa.bindparam("by"))
_IN_TURN = sa.exists().where(leases.c.chat_id == chats.c.id, leases.c.until > sa.bindparam("now"))
_IS_EXPIRED = sa.and_(chats.c.updated_at <= sa.bindparam("expired_until"), ~_IN_TURN)

_ADD_CHAT, _ADD_MESSAGES, _ADD_LEASE = chats.insert(), messages.insert(), leases.insert()
_CHANGE_CHAT, _DELETE_CHAT = chats.update().where(_IS_CHAT), chats.delete().where(_IS_CHAT)
_TRANSCRIPT = (
    messages.select()
    .where(messages.c.chat_id == sa.bindparam("chat"), messages.c.position >= sa.bindparam("start"))
    .order_by(messages.c.position)
)
_HOLDER = sa.select(leases.c.holder).where(_IS_LEASE)
_RENEW, _RELEASE = leases.update().where(_IS_OWN_LEASE), leases.delete().where(_IS_OWN_LEASE)
_CLEAR_EXPIRED_LEASE = leases.delete().where(_IS_LEASE, leases.c.until <= sa.bindparam("now"))


@cache
def _select_chat(expires: bool, lock: bool) -> sa.Select[*tuple[Any, ...]]:
    query = chats.select().where(_IS_CHAT, chats.c.owner == sa.bindparam("owner"))
    query = query.where(~_IS_EXPIRED) if expires else query
    return query.with_for_update() if lock else query


@dataclass(frozen=True)
class Queries:
    connection: sa.Connection
    now: float
    ttl: float | None = None

    def create(self, chat: Chat, first: Sequence[Message]) -> Chat:
        chat = replace(chat, length=len(first), created_at=self.now, updated_at=self.now)
        self.connection.execute(_ADD_CHAT, vars(chat))
        self.append(chat.id, 0, first)
        return chat

    def get(self, owner: str, id: str, *, lock: bool = False) -> Chat:
        query, values = _select_chat(self.ttl is not None, lock), {"chat": id, "owner": owner, **self._times}
        row = is_id(id) and self.connection.execute(query, values).first()
        if not row:
            raise GatewayError(404, "there is no such session")
        return Chat(*row)

    def messages(self, owner: str, id: str, start: int) -> list[Message]:
        self.get(owner, id)
        return self.transcript(id, start)

    def transcript(self, id: str, start: int = 0) -> list[Message]:
        return [
            Message(row.role, row.content, tuple(json.loads(row.tool_calls)), row.tool_name)
            for row in self.connection.execute(_TRANSCRIPT, {"chat": id, "start": start})
        ]

    def page(self, owner: str, limit: int, before: tuple[float, str] | None) -> list[Chat]:
        query = chats.select().where(chats.c.owner == owner)
        if self.ttl is not None:
            query = query.where(~_IS_EXPIRED)
        if before:
            query = query.where(sa.tuple_(chats.c.created_at, chats.c.id) < before)
        query = query.order_by(chats.c.created_at.desc(), chats.c.id.desc()).limit(limit)
        return [Chat(*row) for row in self.connection.execute(query, self._times)]

    def rename(self, owner: str, id: str, title: str) -> Chat:
        return self.change(self.get(owner, id, lock=True), title=title, updated_at=self.now)

    def delete(self, owner: str, id: str) -> None:
        self.get(owner, id, lock=True)
        self.connection.execute(_DELETE_CHAT, {"chat": id})

    def acquire(self, owner: str, id: str, holder: str, seconds: float) -> Chat:
        chat = self.get(owner, id, lock=True)
        if not self.clear_expired_lease(id):
            raise GatewayError(409, "this session is in the middle of another turn; send this one after it")
        self.connection.execute(_ADD_LEASE, {"chat_id": id, "holder": holder, "until": self.now + seconds})
        return chat

    def clear_expired_lease(self, id: str) -> bool:
        """Deletes the lease of a locked chat if it has expired, and says whether the chat is now free."""
        self.connection.execute(_CLEAR_EXPIRED_LEASE, {"chat": id, "now": self.now})
        return self._holder(id) is None

    def renew(self, id: str, holder: str, seconds: float) -> None:
        self.connection.execute(_RENEW, {"chat": id, "by": holder, "until": self.now + seconds})

    def release(self, id: str, holder: str) -> None:
        self.connection.execute(_RELEASE, {"chat": id, "by": holder})

    def commit(
        self, owner: str, id: str, holder: str, new: Sequence[Message], changes: Mapping[str, Any]
    ) -> Chat:
        chat = self.get(owner, id, lock=True)
        if self._holder(id) != holder:
            raise GatewayError(409, "this turn stalled and another took its place, so it was not stored")
        self.release(id, holder)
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
            self.connection.execute(_ADD_MESSAGES, rows)

    def change(self, chat: Chat, **changes: Any) -> Chat:
        self.connection.execute(_CHANGE_CHAT, {"chat": chat.id, **changes})
        return replace(chat, **changes)

    def expire(self, most: int) -> bool:
        """Deletes some expired chats, and says whether there were any."""
        if self.ttl is None:
            return False
        expired = sa.select(chats.c.id).where(_IS_EXPIRED).limit(most).with_for_update(skip_locked=True)
        ids = self.connection.scalars(expired, self._times).all()
        self.connection.execute(chats.delete().where(chats.c.id.in_(ids), _IS_EXPIRED), self._times)
        return bool(ids)

    def _holder(self, id: str) -> str | None:
        holder: str | None = self.connection.scalar(_HOLDER, {"chat": id})
        return holder

    @property
    def _times(self) -> dict[str, float]:
        """The values that `_IS_EXPIRED` takes."""
        return {} if self.ttl is None else {"now": self.now, "expired_until": self.now - self.ttl}
