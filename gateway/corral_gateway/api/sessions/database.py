"""Connections and transactions, and all that differs between SQLite and PostgreSQL. Every call blocks."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import sqlalchemy as sa

from corral_gateway.api.sessions import migrations
from corral_gateway.errors import GatewayError

_WAIT = 5  # seconds, for a connection or for SQLite's lock
_LIBPQ = {
    "application_name": "corral",
    "connect_timeout": "3",
    # These notice a server that has vanished without a word.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}
# Set for the transaction alone, as a connection pooler needs. The first frees a frozen gateway's locks.
_BEGIN = sa.text(
    "SELECT extract(epoch FROM clock_timestamp())::float8,"
    " set_config('idle_in_transaction_session_timeout', '10s', true),"
    " set_config('statement_timeout', '10s', true)"
)


class Database:
    def __init__(self, location: Path | str, connections: int = 1) -> None:
        self._file = location if isinstance(location, Path) else None
        self._name = str(self._file or "PostgreSQL")
        self._opened = False
        self._opening = threading.Lock()
        # SQLite has one writer, and lets the others poll. A lock hands over at once.
        self._writing = threading.Lock() if self._file else nullcontext()
        self.engine = sa.create_engine(
            _url(location),
            connect_args={"timeout": _WAIT, "isolation_level": None}
            if self._file
            else {"prepare_threshold": None},
            pool_size=connections,
            max_overflow=0,
            pool_timeout=_WAIT,
            pool_pre_ping=not self._file,
            hide_parameters=True,
        )
        if self._file:
            sa.event.listen(self.engine, "connect", _prepare_sqlite)

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[tuple[sa.Connection, float]]:
        """A connection, and the time by the database's clock, which all gateways share."""
        with self._refusing():
            if not self._opened:
                self._open()
            with self._begin(write) as begun:
                yield begun

    def format(self) -> str | None:
        """None if Corral has never used this database. Asking creates nothing."""
        with self._refusing():
            if self._file and not self._file.exists():
                return None
            with self._begin(write=False) as (connection, _):
                return migrations.format_of(connection)

    def close(self) -> None:
        self.engine.dispose()

    def _open(self) -> None:
        if self._file:
            with self._opening:
                _keep_private(self._file)
        if self.format() != migrations.HEAD:
            with self._begin(write=True) as (connection, _):
                migrations.upgrade(connection)
        self._opened = True

    @contextmanager
    def _begin(self, write: bool) -> Iterator[tuple[sa.Connection, float]]:
        with self._writing if write else nullcontext(), self.engine.connect() as connection:
            if self._file:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                now = time.time()
            else:
                # A reader sees one moment; a writer that waited for a lock sees what was done meanwhile.
                connection.execution_options(isolation_level="READ COMMITTED" if write else "REPEATABLE READ")
                now = connection.execute(_BEGIN).scalar_one()
            yield connection, now
            connection.commit()

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, OSError, migrations.NewerFormat) as error:
            self._opened = False  # what comes back may be another database
            # The later lines of PostgreSQL's errors can quote a row.
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise GatewayError(
                503, f"the chat store ({self._name}) is unavailable: {cause}", retry_after=2
            ) from None


def _url(location: Path | str) -> sa.URL:
    if isinstance(location, Path):
        return sa.URL.create("sqlite", database=str(location))
    url = sa.make_url(location)
    return url.set(drivername="postgresql+psycopg", query={**_LIBPQ, **url.query})


def _keep_private(file: Path) -> None:
    """SQLite gives new side files the mode of the main one."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = file.resolve()
    # Never open one that exists: closing it would drop the locks that SQLite holds on it.
    with suppress(FileExistsError):
        os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if not file.is_file():
        raise OSError("it is not a file")
    for suffix in ("", "-wal", "-shm"):
        # A volume may hand us another user's file through its group, and its mode is not ours to change.
        with suppress(FileNotFoundError, PermissionError):
            Path(f"{file}{suffix}").chmod(0o600)


def _prepare_sqlite(connection: sqlite3.Connection, _: object) -> None:
    # FULL puts each commit on the disk before it returns.
    for pragma in ("synchronous = FULL", "fullfsync = ON", "foreign_keys = ON", "secure_delete = ON"):
        connection.execute(f"PRAGMA {pragma}")
    deadline = time.monotonic() + _WAIT
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            # When two processes make this switch at once, SQLite fails one without waiting.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
