"""`corral sessions copy`: adds to one database what only another has."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field

from corral_gateway.api.sessions.queries import Queries
from corral_gateway.api.sessions.records import Chat, Message
from corral_gateway.config.settings import CannotStart
from corral_gateway.storage.database import Database
from corral_gateway.storage.location import locate
from corral_gateway.storage.tables import chats
from corral_gateway.usage.copy import copy_usage

_CHATS_AT_ONCE = 50


@dataclass
class Copied:
    """What a copy did, counted in chats but for `requests`."""

    new: int = 0
    continued: int = 0
    present: int = 0
    requests: int = 0  # whose usage was copied
    left: list[str] = field(default_factory=list)  # each names a chat, and why it was not copied


def copy_database(source_url: str, target_url: str) -> Copied:
    if not (source_url.strip() and target_url.strip()):
        raise CannotStart("FROM and TO must each name a database")
    copied = Copied()
    with closing(Database(locate(source_url))) as source, closing(Database(locate(target_url))) as target:
        if source.format() is None:
            raise CannotStart("FROM does not exist, or is not a database of Corral's")
        for batch in _batches(source):
            with target.transaction(write=True) as begun:
                for chat, messages in batch:
                    _add(Queries(*begun), chat, messages, copied)
        copied.requests = copy_usage(source, target)
    return copied


def _batches(source: Database) -> Iterator[list[tuple[Chat, list[Message]]]]:
    """The chats in batches, the last of them short or empty.

    Each batch is read at one moment, so a gateway may go on writing.
    """
    after = ""
    while True:
        with source.transaction(write=False) as (connection, now):
            query = chats.select().where(chats.c.id > after).order_by(chats.c.id).limit(_CHATS_AT_ONCE)
            rows = connection.execute(query).all()
            batch = [(Chat(*row), Queries(connection, now).transcript(row.id)) for row in rows]
        yield batch
        if len(rows) < _CHATS_AT_ONCE:
            return
        after = rows[-1].id


def _add(target: Queries, chat: Chat, messages: list[Message], copied: Copied) -> None:
    row = target.connection.execute(chats.select().where(chats.c.id == chat.id).with_for_update()).first()
    if row is None:
        target.connection.execute(chats.insert(), asdict(chat))
        target.append(chat.id, 0, messages)
        copied.new += 1
        return
    theirs = Chat(*row)
    shared = min(theirs.length, chat.length)
    if theirs.owner != chat.owner or target.transcript(chat.id)[:shared] != messages[:shared]:
        copied.left.append(f"{chat.id} went on differently in the two databases")
    elif theirs.length >= chat.length:
        copied.present += 1
    elif not target.clear_expired_lease(chat.id):
        copied.left.append(f"{chat.id} is in the middle of a turn in TO")
    else:
        target.append(chat.id, shared, messages[shared:])
        # A title or a summary that was made in TO since the last copy stays.
        kept = (
            ("title", "summary", "summarised", "compactions")
            if theirs.summarised > chat.summarised
            else ("title",)
        )
        changes = asdict(chat) | {name: getattr(theirs, name) for name in kept}
        target.change(theirs, **changes | {"updated_at": max(chat.updated_at, theirs.updated_at)})
        copied.continued += 1
