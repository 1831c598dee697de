"""The store, on SQLite and on PostgreSQL."""

import asyncio
import os
import shutil
import sqlite3
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from corral_gateway.api.sessions.records import Chat, Message, new_id
from corral_gateway.api.sessions.store import Store
from corral_gateway.config.settings import CannotStart
from corral_gateway.errors import GatewayError
from corral_gateway.storage import migrations, tables
from corral_gateway.storage.database import Database
from corral_gateway.storage.threads import Storage
from corral_gateway.usage.records import Batch
from tests.lab.processes import run, wait_for
from tests.sessions.storage import FIRST_FORMAT, ODD_TEXT, begin, connected, go_on, pair, refused, sql
from tests.usage.ledgers import ALWAYS, row


def migrate_to(revision, connection):
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(migrations.FOLDER))
    command.upgrade(config, revision)


async def test_any_text_comes_back_as_it_went_in(store, open_store, url):
    call = {"function": {"name": ODD_TEXT, "arguments": {ODD_TEXT: [1, None, ODD_TEXT]}}}
    messages = [Message("assistant", "", (call,)), Message("tool", ODD_TEXT * 20_000, tool_name=ODD_TEXT)]
    chat = await store.create(Chat(new_id(), *[ODD_TEXT] * 5), messages)
    other = open_store(url)
    assert await other.get(ODD_TEXT, chat.id) == chat
    assert await other.messages(ODD_TEXT, chat.id) == messages


async def test_a_turn_adds_messages_and_changes_only_what_it_names(store, url):
    chat = await begin(store, system="Be brief")
    async with store.turn("ann", chat.id) as turn:
        await store.rename("ann", chat.id, "Renamed")
        await turn.commit([], summary="so far", summarised=2)
        assert not sql(url, "SELECT * FROM corral_holds")
    async with store.turn("ann", chat.id) as turn:
        after = await turn.commit(pair("second"), tokens=7)
    assert after == await store.get("ann", chat.id)
    assert (after.title, after.system, after.summary, after.tokens, after.length) == (
        "Renamed",
        "Be brief",
        "so far",
        7,
        4,
    )
    assert await store.messages("ann", chat.id, 2) == pair("second")


async def test_a_turn_that_fails_halfway_leaves_nothing(store):
    chat = await begin(store)
    with pytest.raises(GatewayError) as caught:
        await go_on(store, chat, "private words", tokens=None)  # fails after the messages were written
    assert "private" not in caught.value.message
    assert await store.messages("ann", chat.id) == pair("first")
    assert (await go_on(store, chat, "next")).length == 4


async def test_only_the_owner_finds_a_chat(store):
    chat = await begin(store)
    for owner, id in [("bob", chat.id), ("Ann", chat.id), ("ann", new_id()), ("ann", ODD_TEXT)]:
        for call in (store.get, store.messages, store.delete):
            with refused(404):
                await call(owner, id)
        with refused(404):
            await store.rename(owner, id, "Mine")
        with refused(404):
            await go_on(store, Chat(id, owner), "mine")
    assert await store.page("bob", 10, None) == ([], None)
    assert await store.get("ann", chat.id) == chat


@pytest.mark.parametrize("same_moment", [False, True])
async def test_pages_hold_each_chat_once(store, url, same_moment):
    chats = [await begin(store) for _ in range(6)]
    if same_moment:
        sql(url, "UPDATE corral_chats SET created_at = 1700000000.1")
    seen, cursor = [], None
    for _ in range(3):
        page, cursor = await store.page("ann", 2, cursor)
        seen += [chat.id for chat in page]
        await go_on(store, chats[0], "meanwhile")
        await begin(store)
    ids = [chat.id for chat in chats]
    assert (seen, cursor) == ((sorted(ids) if same_moment else ids)[::-1], None)
    with refused(400, "cursor"):
        await store.page("ann", 2, ODD_TEXT)


async def test_of_many_turns_at_once_one_gets_the_chat(store, open_store, url):
    chat = await begin(store)
    refusals = []

    async def attempt(store):
        try:
            async with store.turn("ann", chat.id) as turn:
                await asyncio.to_thread(wait_for, lambda: len(refusals) == 7, "the others to be refused")
                await turn.commit(pair("winner"))
        except GatewayError as refusal:
            refusals.append(refusal.status)

    await asyncio.gather(*map(attempt, [open_store(url, lease=600) for _ in range(2)] * 4))
    assert refusals == [409] * 7
    assert await store.messages("ann", chat.id) == pair("first") + pair("winner")


async def test_a_long_turn_renews_its_lease(open_store, url):
    store = open_store(url, lease=0.2)
    async with store.turn("ann", (await begin(store)).id):
        first = sql(url, "SELECT until FROM corral_holds")[0]
        await asyncio.to_thread(
            wait_for, lambda: sql(url, "SELECT until FROM corral_holds")[0] > first, "a renewal"
        )


async def test_a_stalled_turn_neither_overwrites_nor_frees_its_successor(open_store, url):
    store = open_store(url, lease=600)
    chat = await begin(store)
    first = store.turn("ann", chat.id)
    stalled = await first.__aenter__()
    sql(url, "UPDATE corral_holds SET until = 0")
    async with store.turn("ann", chat.id) as later:
        with refused(409, "stalled"):
            await stalled.commit(pair("stale"))
        await first.__aexit__(None, None, None)
        with refused(409, "another turn"):
            await go_on(store, chat, "third")
        await later.commit(pair("later"))
    with refused(409, "stalled"):
        await stalled.commit(pair("stale"))
    assert await store.messages("ann", chat.id) == pair("first") + pair("later")


async def test_a_caller_that_leaves_while_the_database_is_busy_leaves_no_lease(open_store, url):
    store = open_store(url, lease=600)
    chat = await begin(store)
    with connected(url) as blocker:
        blocker.exec_driver_sql("UPDATE corral_chats SET tokens = 1")
        leaving = asyncio.create_task(go_on(store, chat, "left"))
        await asyncio.sleep(0.1)  # returns only if the event loop is free
        leaving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await leaving
    assert (await go_on(store, chat, "next")).length == 4


async def test_a_database_that_does_not_answer_gives_503(store, open_store, url):
    chat = await begin(store)
    with connected(url) as blocker:
        blocker.exec_driver_sql("UPDATE corral_chats SET tokens = 1")
        with refused(503, "no answer in 0.1 s"):
            await open_store(url, timeout=0.1).rename("ann", chat.id, "Late")


async def test_deleting_wins_over_a_turn_and_leaves_no_row(store, url):
    chat = await begin(store)
    async with store.turn("ann", chat.id) as turn:
        await store.delete("ann", chat.id)
        with refused(404):
            await turn.commit(pair("late"))
    assert [
        sql(url, f"SELECT * FROM {table}") for table in (tables.chats, tables.messages, tables.leases)
    ] == [[], [], []]


async def test_only_unused_chats_expire_and_only_with_a_ttl(store, open_store, url):
    old, busy = await begin(store), await begin(store)
    async with open_store(url, lease=600).turn("ann", busy.id):
        sql(url, "UPDATE corral_chats SET updated_at = updated_at - 4000")
        fresh = await begin(store)
        assert len((await store.page("ann", 9, None))[0]) == 3
        expiring = open_store(url, ttl=3600)
        with refused(404):
            await expiring.get("ann", old.id)
        upkeep = asyncio.create_task(expiring.run())
        await asyncio.to_thread(
            wait_for, lambda: len(sql(url, "SELECT * FROM corral_messages")) == 4, "expiry"
        )
        upkeep.cancel()
    assert [chat.id for chat in (await store.page("ann", 9, None))[0]] == [fresh.id, busy.id]


def test_processes_that_start_at_once_all_open_a_new_database(url, tmp_path):
    script = """
import asyncio, os, pathlib, sys, time
import psycopg, corral_gateway.storage.database
from corral_gateway.api.sessions.store import Store
from corral_gateway.storage.threads import Storage
gate = pathlib.Path(sys.argv[2])
(gate / str(os.getpid())).touch()
while len(list(gate.iterdir())) < 3:
    time.sleep(0.001)
asyncio.run(Store(Storage(sys.argv[1], 120), None).check())
"""
    (gate := tmp_path / "gate").mkdir()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, [[sys.executable, "-c", script, url, gate]] * 3))
    assert sql(url, "SELECT * FROM corral_version") == [(migrations.HEAD,)]


def test_the_migrations_make_what_a_new_database_has_and_the_code_expects(url):
    def described(connection):
        found = sa.MetaData()
        found.reflect(connection)
        parts = [sa.schema.CreateTable(table) for table in found.tables.values()]
        parts += [sa.schema.CreateIndex(index) for table in found.tables.values() for index in table.indexes]
        rows = {name: len(connection.execute(table.select()).all()) for name, table in found.tables.items()}
        return sorted(str(part.compile(connection)) for part in parts), rows

    assert ScriptDirectory(str(migrations.FOLDER)).get_heads() == [migrations.HEAD]
    with connected(url) as connection:
        new = described(connection)
        tables.metadata.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE corral_version")
        migrate_to("head", connection)
        assert described(connection) == new
        context = MigrationContext.configure(connection, opts={"version_table": migrations.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []


def test_a_gateway_with_a_new_database_loads_no_library_that_it_does_not_use(tmp_path):
    script = """
import asyncio, sys, corral_gateway.app.serve
from corral_gateway.api.sessions.store import Store
from corral_gateway.storage.threads import Storage
asyncio.run(Store(Storage(sys.argv[1], 120), None).check())
print(sys.modules.keys() & {"alembic", "cryptography", "psycopg"})
"""
    assert run([sys.executable, "-c", script, tmp_path / "new.db"]).strip() == "set()"


async def test_a_database_from_a_newer_release_is_refused(store, url):
    sql(url, "UPDATE corral_version SET version_num = '9999'")
    with refused(503, "format 9999, from a newer release"):
        await begin(store)


async def test_a_migration_that_fails_is_undone_and_tried_again(store, url):
    with connected(url) as connection:
        tables.metadata.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE corral_version")
        connection.exec_driver_sql("CREATE TABLE corral_holds (obstacle INTEGER)")
        engine = connection.engine
    with refused(503, "already exists"):
        await store.check()
    with engine.begin() as connection:
        connection.exec_driver_sql("DROP TABLE corral_holds")
    engine.dispose()
    assert (await begin(store)).length == 2


def in_first_format(url, folder):
    """A database with the chats that the first release wrote."""
    file = shutil.copy(FIRST_FORMAT, folder)
    if url.startswith("sqlite"):
        return str(file)
    with (
        closing(sqlite3.connect(file)) as old,
        closing(Database(url)) as new,
        new.engine.begin() as connection,
    ):
        migrate_to("0001", connection)
        for table in (tables.chats, tables.messages, tables.leases):
            untyped = sa.table(table.name, *(sa.column(column.name) for column in table.c))
            connection.execute(untyped.insert().values(old.execute(f"SELECT * FROM {table}").fetchall()))
    return url


async def test_a_database_of_the_first_format_opens_whole(open_store, open_ledger, url, tmp_path):
    url = in_first_format(url, tmp_path)
    store, ledger = open_store(url), open_ledger(url)
    await asyncio.gather(store.check(), ledger.exchange(Batch("a", 1, [row(7)])))
    assert await ledger.query(ALWAYS) == [{"requests": 1, "prompt_tokens": 7, "completion_tokens": 0}]
    chat = Chat(
        "a" * 32, "ann", "Pools", "m:latest", "Be brief", "Asked about pools", 2, 6, 90, 4096, 1, 1.7e9, 1.8e9
    )
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    assert await store.page("ann", 9, None) == ([chat], None)
    assert await store.messages("ann", chat.id) == [
        *pair("Was ist ein Pool?"),
        Message("user", "Add"),
        Message("assistant", "", (call,)),
        Message("tool", "2", tool_name="add"),
        Message("assistant", "Two"),
    ]
    assert await store.messages("bob", "b" * 32) == pair(ODD_TEXT)
    assert (await go_on(store, chat, "and now?")).length == 8  # the file has a killed gateway's lease on it


async def test_the_default_file_is_private_and_synced(open_store, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    folder = tmp_path / "corral"

    def modes():
        return {path.name: stat.S_IMODE(path.stat().st_mode) for path in [folder, *folder.iterdir()]}

    umask = os.umask(0)
    try:
        await begin(open_store(None))
    finally:
        os.umask(umask)
    private = {"corral": 0o700} | {f"sessions.db{end}": 0o600 for end in ("", "-wal", "-shm", "-reserve")}
    assert modes() == private
    for path in folder.iterdir():
        path.chmod(0o664)
    assert sql(None, "PRAGMA synchronous") == [(2,)]
    assert modes() == private


async def test_deleted_text_leaves_the_file(tmp_path):
    store = Store(storage := Storage(str(file := tmp_path / "chats.db")), None)
    await store.delete("ann", (await begin(store, "forget me " * 2000)).id)
    await store.aclose()
    await storage.aclose()
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    assert b"forget me" not in file.read_bytes()


async def test_a_file_that_is_no_database_is_left_alone(open_store, tmp_path):
    (file := tmp_path / "notes.txt").write_text("my notes " * 100)
    with refused(503, "not a database"):
        await begin(open_store(str(file)))
    assert file.read_text() == "my notes " * 100


async def test_a_wrong_password_is_named_but_not_shown(open_store, postgres):
    with refused(503, "password authentication failed") as caught:
        await open_store(postgres.url("postgres").replace(postgres.password, "hunter2")).check()
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(
    "text",
    [
        "mysql://u:hunter2@127.0.0.1/db",
        "postgresql://u:x@hunter2@127.0.0.1/db",
        "postgresql://u:hunter2/db",
        "host=127.0.0.1 password=hunter2",
        "sqlite://",
        "sqlite:///:memory:",
    ],
)
def test_a_bad_url_is_refused_without_repeating_it(text):
    with pytest.raises(CannotStart, match="database") as caught:
        Storage(text)
    assert "hunter2" not in str(caught.value)
