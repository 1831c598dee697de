"""Creates the tables of the usage ledger."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    ledger = op.create_table(
        "corral_ledger",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("tags", sa.Text, nullable=False),
    )
    op.bulk_insert(ledger, [{"id": secrets.token_hex(16), "version": 0, "tags": secrets.token_hex(3)}])
    op.create_table(
        "corral_usage_series",
        sa.Column(
            "id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True, autoincrement=False
        ),
        sa.Column("origin", sa.String(32), nullable=False),
        sa.Column("key", sa.LargeBinary, nullable=False),
        sa.Column("account", sa.LargeBinary, nullable=False),
        sa.Column("team", sa.LargeBinary, nullable=False),
        sa.Column("user", sa.LargeBinary),
        sa.Column("model", sa.LargeBinary, nullable=False),
        sa.Column("endpoint", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "corral_usage",
        sa.Column("hour", sa.BigInteger, primary_key=True),
        sa.Column("series", sa.BigInteger, primary_key=True),
        sa.Column("day", sa.String(10), primary_key=True),
        sa.Column("requests", sa.BigInteger, nullable=False),
        sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
        sa.Column("completion_tokens", sa.BigInteger, nullable=False),
        sa.Index("corral_usage_by_series", "series", "hour"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "corral_usage_totals",
        sa.Column("period", sa.String(10), primary_key=True),
        sa.Column("kind", sa.String(4), primary_key=True),
        sa.Column("name", sa.LargeBinary, primary_key=True),
        sa.Column("user", sa.LargeBinary, primary_key=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Index("corral_usage_totals_by_version", "version"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "corral_usage_writers",
        sa.Column("id", sa.String(64), primary_key=True),
        sa.Column("number", sa.BigInteger, nullable=False),
        sa.Column("seen_at", sa.Double, nullable=False),
        sa.Column("read_at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "corral_last_uses",
        sa.Column("account", sa.LargeBinary, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
