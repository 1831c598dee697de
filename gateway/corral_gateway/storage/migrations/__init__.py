"""Brings a database to today's format: whole or not at all, and one gateway at a time."""

import secrets
import threading
from pathlib import Path

import sqlalchemy as sa

from corral_gateway.storage import tables

HEAD = "0002"  # known here, so that a start with nothing to migrate does not load Alembic
VERSION_TABLE = "corral_version"
FOLDER = Path(__file__).parent

_ADVISORY_LOCK = int.from_bytes(b"corral")
_alembic_in_use = threading.Lock()  # its context is global


class NewerFormat(Exception):
    """A newer release has migrated the database."""


def format_of(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(sa.select(sa.table(VERSION_TABLE, sa.column("version_num", sa.String))))


def upgrade(connection: sa.Connection) -> None:
    """Migrates within a writing transaction, which on SQLite already keeps the other gateways out."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '60s'")
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        _create(connection)
    elif format_of(connection) != HEAD:  # or another gateway came first
        _migrate(connection)


def _create(connection: sa.Connection) -> None:
    """Makes what the migrations would, but without Alembic, which would stay in memory for good."""
    version = sa.Table(
        VERSION_TABLE,
        sa.MetaData(),
        sa.Column("version_num", sa.String(32)),
        sa.PrimaryKeyConstraint("version_num", name=f"{VERSION_TABLE}_pkc"),
    )
    for metadata in (version.metadata, tables.metadata):
        metadata.create_all(connection, checkfirst=False)
    connection.execute(version.insert(), {"version_num": HEAD})
    ledger = {"id": secrets.token_hex(16), "version": 0, "tags": secrets.token_hex(3)}
    connection.execute(tables.ledger.insert(), ledger)


def _migrate(connection: sa.Connection) -> None:
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(FOLDER).replace("%", "%%"))
    with _alembic_in_use:
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        if (found := format_of(connection)) and found not in known:
            raise NewerFormat(
                f"the database has format {found}, from a newer release of Corral;"
                f" this release reads up to {HEAD}, so upgrade it"
            )
        command.upgrade(config, "head")
