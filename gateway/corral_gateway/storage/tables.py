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
_ROW_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")  # which SQLite finds fastest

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

# The ledger's one row. Whoever adds usage updates it first, so writers take turns.
ledger = sa.Table(
    "corral_ledger",
    metadata,
    sa.Column("id", sa.String(32), primary_key=True),  # random
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("tags", sa.Text, nullable=False),  # a random one for each recent version, the latest first
)

# Each combination of names is stored once, which keeps the many rows of `usage` small.
series = sa.Table(
    "corral_usage_series",
    metadata,
    sa.Column("id", _ROW_ID, primary_key=True, autoincrement=False),  # a hash of the other columns
    sa.Column("origin", sa.String(32), nullable=False),  # the ledger that first recorded this usage
    sa.Column("key", AnyText, nullable=False),
    sa.Column("account", AnyText, nullable=False),
    sa.Column("team", AnyText, nullable=False),
    sa.Column("user", AnyText),  # null for a key that names no people
    sa.Column("model", AnyText, nullable=False),
    sa.Column("endpoint", AnyText, nullable=False),
)

usage = sa.Table(
    "corral_usage",
    metadata,
    sa.Column("hour", sa.BigInteger, primary_key=True),
    sa.Column("series", sa.BigInteger, primary_key=True),
    sa.Column("day", sa.String(10), primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("completion_tokens", sa.BigInteger, nullable=False),
    sa.Index("corral_usage_by_series", "series", "hour"),
    sqlite_with_rowid=False,
)

# What budgets are held against: each spender's tokens in the recent days and months.
totals = sa.Table(
    "corral_usage_totals",
    metadata,
    sa.Column("period", sa.String(10), primary_key=True),
    sa.Column("kind", sa.String(4), primary_key=True),
    sa.Column("name", AnyText, primary_key=True),
    sa.Column("user", AnyText, primary_key=True),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("version", sa.BigInteger, nullable=False),  # the ledger's, when this last changed
    sa.Index("corral_usage_totals_by_version", "version"),
    sqlite_with_rowid=False,
)

# One row for each run of a gateway.
writers = sa.Table(
    "corral_usage_writers",
    metadata,
    sa.Column("id", sa.String(64), primary_key=True),
    sa.Column("number", sa.BigInteger, nullable=False),  # of its last stored batch
    sa.Column("seen_at", sa.Double, nullable=False),
    sa.Column("read_at", sa.Double, nullable=False),  # when it asked for totals; 0 if it does not
    sqlite_with_rowid=False,
)

last_uses = sa.Table(
    "corral_last_uses",
    metadata,
    sa.Column("account", AnyText, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
    sqlite_with_rowid=False,
)
