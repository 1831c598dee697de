"""A chat store that cannot be written: locked, read-only, or on a full disk."""

import asyncio
import os
import random
import shutil
import sqlite3
from contextlib import ExitStack, closing, contextmanager

import psycopg
import pytest

from corral_gateway.errors import GatewayError
from tests.gateway.pools import Pool, endpoint
from tests.lab.processes import wait_for
from tests.sessions.chats import path, refusal, said, say
from tests.sessions.small_disk import SmallDisk
from tests.sessions.storage import FIRST_FORMAT, begin, go_on, refused, sql


def text(size=12_000):
    """Random, so that it takes up space wherever it is stored."""
    return random.randbytes(size // 2).hex()


def problem(gateway):
    return gateway.http.get("/v1/health").json().get("store_problem")


def assert_refused_before_the_model_runs(gateway, server, chat, cause):
    before = len(server.seen)
    for response in (say(gateway), say(gateway, chat=chat)):
        status, message = refusal(response)
        assert (status, len(server.seen)) == (503, before)
        assert cause in message
    assert gateway.http.get(path(chat)).is_success
    assert cause in problem(gateway)


@contextmanager
def unwritable(url):
    """Reads still work."""
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            yield "locked"
        return
    with psycopg.connect(url, autocommit=True) as other:

        def set_read_only(value):
            other.execute(f"ALTER DATABASE {other.info.dbname} SET default_transaction_read_only = {value}")
            other.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
                " WHERE datname = current_database() AND pid <> pg_backend_pid()"
            )

        set_read_only("on")
        yield "read-only"
        set_read_only("off")


@pytest.mark.slow  # each call waits for SQLite's lock
def test_a_store_that_takes_no_writes_costs_no_model_time_and_shows_in_health(serve, fake, url):
    server = fake()
    gateway = serve(endpoint("one", server), args=["--database", url])
    chat = said(gateway)
    with unwritable(url) as cause:
        assert_refused_before_the_model_runs(gateway, server, chat, cause)
    wait_for(lambda: problem(gateway) is None, "the problem to clear with no chat call")
    assert say(gateway, chat=chat).is_success


@contextmanager
def refusing_messages(url):
    """Every other table still takes writes."""
    if url.startswith("sqlite"):
        trigger = "BEFORE INSERT ON corral_messages BEGIN SELECT RAISE(ABORT, 'no_more'); END"
        sql(url, f"CREATE TRIGGER no_more {trigger}")
        yield
        sql(url, "DROP TRIGGER no_more")
    else:
        sql(url, "ALTER TABLE corral_messages ADD CONSTRAINT no_more CHECK (false) NOT VALID")
        yield
        sql(url, "ALTER TABLE corral_messages DROP CONSTRAINT no_more")


async def test_any_failed_call_is_the_problem_until_a_chat_can_be_stored(store, url):
    chat, other = await begin(store), await begin(store)
    with refused(404):
        await store.get("bob", chat.id)
    assert store.problem is None
    for call in (store.check, lambda: begin(store), store.turn("ann", chat.id).__aenter__):
        with refusing_messages(url):
            with refused(503, "no_more") as caught:
                await call()
            assert store.problem == caught.value.message
            await store.page("ann", 9, None)
            await store.rename("ann", chat.id, "Renamed")
            assert store.problem == caught.value.message
        await go_on(store, chat, "again")
        assert store.problem is None
    await store.check()
    assert sorted(sql(url, "SELECT id FROM corral_chats")) == sorted([(chat.id,), (other.id,)])


async def test_an_idle_store_finds_out_by_itself(store, url):
    await store.check()
    with refusing_messages(url):
        watching = asyncio.create_task(store.run())
        await asyncio.to_thread(wait_for, lambda: store.problem, "the health check")
        watching.cancel()
    assert "no_more" in store.problem


@pytest.fixture
def disk(tmp_path):
    with SmallDisk(tmp_path / "disk", "2m") as disk:
        yield disk


@pytest.fixture
def server(fake):
    return fake(loaded=["m:latest"])


@pytest.fixture
def serve_behind(tmp_path, server):
    """Starts a gateway on an SQLite file, as the argument of another command."""
    with ExitStack() as stack:

        def start(command, folder):
            gateway = Pool(tmp_path, [endpoint("one", server)], "--database", str(folder / "chats.db"))
            gateway.command = [*command, *gateway.command]
            return stack.enter_context(gateway)

        yield start


def chat_until_refused(gateway, server):
    chats = []
    for _ in range(400):
        before = len(server.seen)
        if not (response := say(gateway, text())).is_success:
            assert (response.status_code, len(server.seen)) == (503, before)
            return chats
        chats.append(response.json())
    raise AssertionError("the disk never filled")


def assert_deleting_makes_room(gateway, chats):
    for chat in chats:
        assert gateway.http.delete(path(chat)).status_code == 200
    assert problem(gateway) is None
    assert say(gateway, chat=said(gateway, text())).is_success


@pytest.mark.parametrize("restart", [None, "stop", "kill"])
@pytest.mark.parametrize("filled_by", [pytest.param("chats", marks=pytest.mark.slow), "another program"])
def test_deleting_chats_frees_a_full_disk(disk, serve_behind, server, filled_by, restart):
    gateway = serve_behind(disk.enter, disk.folder)
    chats = [said(gateway, text()) for _ in range(6)]
    if filled_by == "another program":
        disk.fill()
    chats += chat_until_refused(gateway, server)
    assert filled_by != "chats" or len(chats) > 60
    if restart:
        getattr(gateway, restart)()
        disk.fill()
        gateway.start()
    assert_refused_before_the_model_runs(gateway, server, chats[0], "disk is full")
    assert_deleting_makes_room(gateway, chats[-6:])
    assert all(gateway.http.get(path(chat)).is_success for chat in chats[:-6])


def test_chats_go_on_once_another_program_has_made_room(disk, serve_behind, server):
    gateway = serve_behind(disk.enter, disk.folder)
    chat = said(gateway)
    disk.fill()
    chat_until_refused(gateway, server)
    disk.empty()
    assert say(gateway, text(), chat).is_success
    assert problem(gateway) is None


def test_a_chat_larger_than_the_reserve_can_be_deleted_on_a_full_disk(disk, serve_behind, server):
    gateway = serve_behind(disk.enter, disk.folder)
    chat = said(gateway)
    for _ in range(400):
        if not say(gateway, text(), chat).is_success:
            break
    disk.fill()
    assert len(gateway.http.get(path(chat)).content) > (disk.outside / "chats.db-reserve").stat().st_size
    assert "disk is full" in problem(gateway)
    assert_deleting_makes_room(gateway, [chat])


def test_a_full_disk_holds_up_neither_a_migration_nor_the_deletion_after_it(disk, serve_behind):
    with closing(sqlite3.connect(shutil.copy(FIRST_FORMAT, disk.folder.parent))) as old:
        old.execute("UPDATE corral_chats SET owner = CAST('(local)' AS BLOB)")
        old.commit()
    shutil.copy(disk.folder.parent / FIRST_FORMAT.name, disk.outside / "chats.db")
    (disk.outside / "chats.db-reserve").write_bytes(bytes(2**19))
    disk.fill()
    gateway = serve_behind(disk.enter, disk.folder)
    assert gateway.chat().is_success  # so that usage wants space too
    assert [gateway.http.delete(f"/v1/sessions/{'a' * 32}").status_code for _ in range(2)] == [200, 404]
    disk.empty()
    wait_for(lambda: gateway.http.get("/v1/usage").is_success, "the ledger to work")
    assert gateway.http.get(f"{gateway.admin_url}/usage").json()["rows"][0]["requests"] == 1


def test_deleting_chats_frees_a_file_at_its_size_limit(tmp_path, serve_behind, server):
    gateway = serve_behind(["prlimit", f"--fsize={2**19}"], tmp_path)
    chats = chat_until_refused(gateway, server)
    gateway.stop()
    gateway.start()
    assert_refused_before_the_model_runs(gateway, server, chats[0], "disk is full")
    assert_deleting_makes_room(gateway, chats[-6:])


@pytest.fixture
def small_postgres_url(postgres):
    """A database whose tables are on a small disk."""
    owner = (postgres.cwd / "data").stat()
    user = ["setpriv", f"--reuid={owner.st_uid}", f"--regid={owner.st_gid}", "--clear-groups"]
    url = postgres.new_database()
    name = url.rpartition("/")[2]
    with (
        SmallDisk(postgres.cwd / name, "1m", user if os.geteuid() == 0 else ()) as disk,
        psycopg.connect(postgres.url("postgres"), autocommit=True) as admin,
    ):
        admin.execute(f"CREATE TABLESPACE {name} LOCATION '{disk.outside}'")
        admin.execute(f"ALTER DATABASE {name} SET default_tablespace = {name}")
        yield url
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        admin.execute(f"DROP TABLESPACE {name}")


async def test_deleting_chats_frees_the_full_disk_of_postgresql(small_postgres_url, open_store):
    store, chats = open_store(small_postgres_url), []
    with pytest.raises(GatewayError, match="No space left"):
        for _ in range(400):
            chats.append(await begin(store, text()))
    with refused(503, "No space left"):
        await store.check()
    restarted = open_store(small_postgres_url)
    for chat in chats[-10:]:
        await restarted.delete("ann", chat.id)
    await store.check()
    assert store.problem is None
    assert (await begin(restarted, text())).length == 2
