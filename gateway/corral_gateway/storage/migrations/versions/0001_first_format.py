"""Creates the tables of chats, their messages, and the leases on their turns."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "corral_chats",
        sa.Column("id", sa.String(32), primary_key=True),
        sa.Column("owner", sa.LargeBinary, nullable=False),
        sa.Column("title", sa.LargeBinary, nullable=False),
        sa.Column("model", sa.LargeBinary, nullable=False),
        sa.Column("system", sa.LargeBinary, nullable=False),
        sa.Column("summary", sa.LargeBinary, nullable=False),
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
    op.create_table(
        "corral_messages",
        sa.Column(
            "chat_id", sa.String(32), sa.ForeignKey("corral_chats.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("position", sa.BigInteger, primary_key=True),
        sa.Column("role", sa.LargeBinary, nullable=False),
        sa.Column("content", sa.LargeBinary, nullable=False),
        sa.Column("tool_calls", sa.LargeBinary, nullable=False),
        sa.Column("tool_name", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "corral_holds",
        sa.Column(
            "chat_id", sa.String(32), sa.ForeignKey("corral_chats.id", ondelete="CASCADE"), primary_key=True
        ),
        sa.Column("holder", sa.String(32), nullable=False),
        sa.Column("until", sa.Double, nullable=False),
    )
