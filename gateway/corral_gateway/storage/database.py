"""Connections and transactions, and all that differs between SQLite and PostgreSQL. Every call blocks."""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from corral_gateway.storage import migrations, tables
from corral_gateway.storage.disk_space import DiskSpace
from corral_gateway.storage.failures import DiskFull, Unavailable

T = TypeVar("T")
Work = Callable[[sa.Connection, float], T]

_WAIT = 5  # seconds, for SQLite's lock
_STATEMENT_SECONDS = 10
_PAGE_BYTES = 4096
_ROWS_AT_ONCE = 1000
_POSTGRES_DISK_FULL = "53100"
_LIBPQ = {
    "application_name": "corral",
    "connect_timeout": "3",
    # These notice a server that has vanished without a word.
    "keepalives_idle": "5",
    "keepalives_interval": "2",
    "tcp_user_timeout": "10000",
}
# Reads the clock, and sets timeouts for this transaction alone, as a connection pooler needs.
# The first timeout frees a frozen gateway's locks.
_BEGIN = sa.text(
    "SELECT extract(epoch FROM clock_timestamp())::float8,"
    " set_config('idle_in_transaction_session_timeout', '10s', true),"
    f" set_config('statement_timeout', '{_STATEMENT_SECONDS}s', true)"
)


class Database:
    """A pool of connections. It opens and migrates the database on first use, and fails with 503."""

    def __init__(self, location: Path | str) -> None:
        self._file = location if isinstance(location, Path) else None
        self._name = str(self._file or "PostgreSQL")
        self._opened = self._prepared = False
        self._opening = threading.Lock()
        # SQLite has one writer, and lets the others poll. A lock hands over at once.
        self._writing = threading.RLock() if self._file else nullcontext()
        self.space = DiskSpace(self._file) if self._file else None
        self.engine = sa.create_engine(
            _url(location),
            connect_args={"timeout": _WAIT, "isolation_level": None}
            if self._file
            else {"prepare_threshold": None},
            pool_size=0,  # no limit but the callers' threads, so none waits for another's connection
            pool_use_lifo=True,
            pool_pre_ping=not self._file,
            hide_parameters=True,
        )
        if self._file:
            sa.event.listen(self.engine, "connect", self._prepare_sqlite)

    @contextmanager
    def transaction(self, *, write: bool) -> Iterator[tuple[sa.Connection, float]]:
        """A connection, and the time by the database's clock, which all gateways share."""
        with self._failing_with_503():
            self._open()
            with self._begin(write) as begun:
                yield begun

    def run(self, work: Work[T], *, write: bool) -> T:
        """Does `work` in a transaction. If the disk is full, it frees what space it can and tries again."""
        with self._failing_with_503():
            try:
                return self._attempt(work, write)
            except sa.exc.DBAPIError as error:
                if not _is_disk_full(error):
                    raise
            if self.space is None:
                self.vacuum(truncate=True)
                return self._attempt(work, write)
            with self._writing, self.space.reserve_lent():
                return self._attempt_with_empty_wal(work, write)

    def delete(self, work: Work[T]) -> T:
        """Runs `work`, which deletes. SQLite overwrites the text, unless a full disk has no room for it."""
        try:
            return self.run(work, write=True)
        except DiskFull:
            if self.space is None:
                raise

        def without_overwriting(connection: sa.Connection, now: float) -> T:
            connection.exec_driver_sql("PRAGMA secure_delete = FAST")
            try:
                return work(connection, now)
            finally:
                connection.exec_driver_sql("PRAGMA secure_delete = ON")

        return self.run(without_overwriting, write=True)

    @contextmanager
    def long_read(self) -> Iterator[sa.Connection]:
        """A reading transaction whose statements together get the time of one."""
        with self.transaction(write=False) as (connection, _), ExitStack() as stack:
            deadline = time.monotonic() + _STATEMENT_SECONDS

            def check(*_: object) -> None:
                if time.monotonic() > deadline:
                    raise OSError(f"the query took over {_STATEMENT_SECONDS} s: ask for a shorter time")

            sa.event.listen(connection, "before_execute", check)
            if isinstance(driver := connection.connection.driver_connection, sqlite3.Connection):
                driver.set_progress_handler(lambda: time.monotonic() > deadline, 1_000_000)
                stack.callback(driver.set_progress_handler, None, 0)
            try:
                yield connection
            except sa.exc.OperationalError:
                check()
                raise

    def format(self) -> str | None:
        """The database's format, or None if Corral has never used it. Asking creates nothing."""
        with self._failing_with_503():
            return None if self._file and not self._file.exists() else self._read_format()

    def close(self) -> None:
        self.engine.dispose()
        if self.space and self._prepared:
            with suppress(OSError):
                self.space.fill_reserve()  # from the space that the WAL has just left

    def _read_format(self) -> str | None:
        with self._begin(write=False) as (connection, _):
            return migrations.format_of(connection)

    def _open(self) -> None:
        if self._opened:
            return
        if self._file:
            with self._opening:
                _make_private(self._file)
        if self._read_format() != migrations.HEAD:
            with self._begin(write=True) as (connection, _):
                migrations.upgrade(connection)
        self._opened = True

    def _attempt(self, work: Work[T], write: bool) -> T:
        self._open()
        if write and self.space and not self._prepared:
            self._prepared = True
            with self._writing:
                self.space.fill_reserve()
        with (
            self._begin(write) as (connection, now),
            self.bounded_growth(connection) if write else nullcontext(),
        ):
            return work(connection, now)

    def _attempt_with_empty_wal(self, work: Work[T], write: bool) -> T:
        self._checkpoint()
        try:
            return self._attempt(work, write)
        finally:
            self._checkpoint()

    @contextmanager
    def bounded_growth(self, connection: sa.Connection, margin: int = 0) -> Iterator[None]:
        """Fails if the block makes an SQLite database larger than its file can become.

        SQLite would commit that to the WAL, which could then never be emptied, so nothing could be deleted.
        """
        if self.space is None:
            yield
            return
        before = _logical_size(connection)
        yield
        after = _logical_size(connection)
        if after > before and after + margin > self.space.largest_file():
            raise OSError("its disk is full: delete chats, or make room")

    def _checkpoint(self) -> None:
        """Moves SQLite's WAL into the file and frees its space, if it can."""
        with suppress(sa.exc.DBAPIError), self.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

    def vacuum(self, *, truncate: bool) -> None:
        """Lets PostgreSQL reuse the space of deleted chats now, not when autovacuum gets to it."""
        with self._failing_with_503(), self.engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            for table in tables.metadata.tables:
                with suppress(sa.exc.DBAPIError):
                    connection.exec_driver_sql(f"VACUUM (SKIP_LOCKED, TRUNCATE {truncate}) {table}")

    @contextmanager
    def _begin(self, write: bool) -> Iterator[tuple[sa.Connection, float]]:
        began = time.monotonic()
        with self._writing if write else nullcontext(), self.engine.connect() as connection:
            if self._file:
                # Behind another program's lock, our writers' waits would otherwise add up.
                seconds = max(_WAIT - (time.monotonic() - began), _WAIT / 10)
                if connection.info.get("busy_timeout") != (ms := round(seconds * 10) * 100):
                    connection.exec_driver_sql(f"PRAGMA busy_timeout = {ms}").close()
                    connection.info["busy_timeout"] = ms
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                now = time.time()
            else:
                # A reader sees one moment; a writer that waited for a lock sees what was done meanwhile.
                connection.execution_options(isolation_level="READ COMMITTED" if write else "REPEATABLE READ")
                now = connection.execute(_BEGIN).scalar_one()
            yield connection, now
            connection.commit()

    @contextmanager
    def _failing_with_503(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, OSError, migrations.NewerFormat) as error:
            self._opened = False  # what comes back may be another database
            # The later lines of PostgreSQL's errors can quote a row.
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise (DiskFull if _is_disk_full(error) else Unavailable)(self._name, cause) from None

    def _prepare_sqlite(self, connection: sqlite3.Connection, _: object) -> None:
        assert self.space
        # FULL puts each commit on the disk before it returns.
        for pragma in ("synchronous = FULL", "fullfsync = ON", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {pragma}")
        connection.execute("PRAGMA temp_store = MEMORY")  # a Pod has no writable /tmp
        # What waits in the WAL must fit into the reserve, should another program fill the disk.
        connection.execute(f"PRAGMA wal_autocheckpoint = {self.space.reserve_bytes // 2 // _PAGE_BYTES + 1}")
        _switch_to_wal(connection)


def in_parts(result: sa.Result[Any]) -> Iterator[Any]:
    """The rows, fetched a few at a time: a driver keeps the interpreter's lock while it converts them."""
    for part in result.partitions(_ROWS_AT_ONCE):
        yield from part


def _is_disk_full(error: Exception) -> bool:
    """Whether an error can mean a full disk. To SQLite, a quota or a full disk at opening is an I/O error."""
    cause = getattr(error, "orig", None)
    if isinstance(cause, sqlite3.OperationalError):
        return getattr(cause, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
    return getattr(cause, "sqlstate", None) == _POSTGRES_DISK_FULL


def _logical_size(connection: sa.Connection) -> int:
    """The bytes of an SQLite database, with what is still in the WAL."""
    if "page_size" not in connection.info:  # which cannot change once there is a WAL
        connection.info["page_size"] = connection.exec_driver_sql("PRAGMA page_size").scalar_one()
    return int(connection.exec_driver_sql("PRAGMA page_count").scalar_one() * connection.info["page_size"])


def _url(location: Path | str) -> sa.URL:
    if isinstance(location, Path):
        return sa.URL.create("sqlite", database=str(location))
    url = sa.make_url(location)
    return url.set(drivername="postgresql+psycopg", query={**_LIBPQ, **url.query})


def _make_private(file: Path) -> None:
    """Makes the file, and lets only its owner read it. SQLite gives new side files the same mode."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = file.resolve()
    # Never open one that exists: closing it would drop the locks that SQLite holds on it.
    with suppress(FileExistsError):
        os.close(os.open(file, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    if not file.is_file():
        raise OSError("it is not a file")
    for suffix in ("", "-wal", "-shm", "-reserve"):
        # A volume may hand us another user's file through its group, and its mode is not ours to change.
        with suppress(FileNotFoundError, PermissionError):
            Path(f"{file}{suffix}").chmod(0o600)


def _switch_to_wal(connection: sqlite3.Connection) -> None:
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
