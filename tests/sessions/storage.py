"""Fixtures that run a test once on SQLite and once on PostgreSQL."""

from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import pytest

from corral_gateway.api.sessions.records import Chat, Message, new_id
from corral_gateway.api.sessions.store import Store
from corral_gateway.errors import GatewayError
from corral_gateway.storage.database import Database
from corral_gateway.storage.location import locate
from corral_gateway.storage.threads import Storage
from tests.lab.postgres import Postgres

FIRST_FORMAT = Path(__file__).parent / "fixtures" / "format-0001.db"
ODD_TEXT = "nul \0, lone \ud800 and \udfff, halves \ud83d\ude00, 😀, \ufeff\r\n'; DROP TABLE x; -- %s :a \\"


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/chats/sessions.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
async def open_storage():
    async with AsyncExitStack() as stack:

        def open_one(url, timeout=120):
            storage = Storage(url, timeout)
            stack.push_async_callback(storage.aclose)
            return storage

        yield open_one


@pytest.fixture
async def open_store(open_storage):
    async with AsyncExitStack() as stack:

        def open_one(url, ttl=None, timeout=120, **options):
            store = Store(open_storage(url, timeout), ttl, **options)
            stack.push_async_callback(store.aclose)
            return store

        yield open_one


@pytest.fixture
def store(open_store, url):
    return open_store(url)


def pair(text):
    return [Message("user", text), Message("assistant", f"about {text}")]


async def begin(store, text="first", owner="ann", **fields):
    return await store.create(Chat(new_id(), owner, **fields), pair(text))


async def go_on(store, chat, text, **changes):
    async with store.turn(chat.owner, chat.id) as turn:
        return await turn.commit(pair(text), **changes)


@contextmanager
def refused(status, match=None):
    with pytest.raises(GatewayError, match=match) as caught:
        yield caught
    assert caught.value.status == status


@contextmanager
def connected(url):
    """A writing transaction of the test's own."""
    database = Database(locate(url))
    try:
        with database.transaction(write=True) as (connection, _):
            yield connection
    finally:
        database.close()


def sql(url, statement):
    with connected(url) as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None
