"""The tables as they are today. A change here needs a new file in migrations/versions."""

import sqlalchemy as sa


class AnyText(sa.TypeDecorator[str]):
    """Text stored as bytes: PostgreSQL's text takes no NUL, and neither driver takes a lone surrogate."""

    impl = sa.LargeBinary
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else value.encode("utf-8", "surrogatepass")

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> str | None:
        return None if value is None else value.decode("utf-8", "surrogatepass")


metadata = sa.MetaData()

chats = sa.Table(
    "corral_chats",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),
    sa.Column("owner", AnyText, nullable=False),
    sa.Column("title", AnyText, nullable=False),
    sa.Column("model", AnyText, nullable=False),
    sa.Column("system", AnyText, nullable=False),
    sa.Column("summary", AnyText, nullable=False),
    sa.Column("summarised", sa.BigInteger, nullable=False),
    sa.Column("length", sa.BigInteger, nullable=False),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("limit", sa.BigInteger, nullable=False),
    sa.Column("compactions", sa.BigInteger, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("updated_at", sa.Double, nullable=False),
    sa.Index("corral_chats_by_owner", "owner", "created_at", "id"),
    sa.Index("corral_chats_by_age", "updated_at"),
)

messages = sa.Table(
    "corral_messages",
    metadata,
    sa.Column("chat_id", sa.String(32), sa.ForeignKey(chats.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("role", AnyText, nullable=False),
    sa.Column("content", AnyText, nullable=False),
    sa.Column("tool_calls", AnyText, nullable=False),  # JSON
    sa.Column("tool_name", AnyText, nullable=False),
)

# Who has a chat's turn. It is apart from the chat, so that renewing a lease rewrites a few bytes only.
leases = sa.Table(
    "corral_holds",
    metadata,
    sa.Column("chat_id", sa.String(32), sa.ForeignKey(chats.c.id, ondelete="CASCADE"), primary_key=True),
    sa.Column("holder", sa.String(32), nullable=False),
    sa.Column("until", sa.Double, nullable=False),
)
