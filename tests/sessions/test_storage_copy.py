"""`corral sessions copy`, from a file to SQLite and to PostgreSQL."""

import asyncio

import pytest
from typer.testing import CliRunner

from corral_gateway.access.budgets import Spender
from corral_gateway.cli import app
from corral_gateway.usage import copy as usage_copy
from corral_gateway.usage.records import Batch
from tests.sessions.storage import ODD_TEXT, begin, go_on, pair
from tests.usage.ledgers import ALWAYS, DAY, HOUR, PERIODS, row, totals_of


@pytest.fixture
def file(tmp_path):
    return str(tmp_path / "old.db")


def copy(source, target, status=0):
    result = CliRunner().invoke(app, ["sessions", "copy", source, target], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


async def everything(store):
    chats, _ = await store.page("ann", 1000, None)
    return [(chat, await store.messages("ann", chat.id)) for chat in chats]


async def test_every_chat_arrives_once_and_can_go_back(open_store, file, store, url, tmp_path):
    old = open_store(file)
    await asyncio.gather(*(begin(old, f"{n} {ODD_TEXT}", title=ODD_TEXT, tokens=n) for n in range(60)))
    before = await everything(old)
    assert "copied: 60, continued: 0, already there: 0" in copy(file, url)
    assert "copied: 0, continued: 0, already there: 60" in copy(file, url)
    copy(url, back := str(tmp_path / "back.db"))
    for each in (old, store, open_store(back)):
        assert await everything(each) == before


async def test_a_second_copy_adds_later_turns_and_overwrites_nothing(open_store, file, store, url):
    old = open_store(file)
    behind, ahead, forked, busy = [await begin(old) for _ in range(4)]
    copy(file, url)
    for chat in (behind, forked, busy):
        await go_on(old, chat, "old", tokens=9)
    for chat in (ahead, forked):
        await go_on(store, chat, "new")
    await store.rename("ann", behind.id, "Renamed")
    async with open_store(url, lease=600).turn("ann", busy.id):
        output = copy(file, url, status=1)
    assert "copied: 0, continued: 1, already there: 1" in output
    assert f"{forked.id} went on differently" in output
    assert f"{busy.id} is in the middle of a turn" in output
    later = [await store.messages("ann", chat.id, 2) for chat in (behind, ahead, forked, busy)]
    assert later == [pair("old"), pair("new"), pair("new"), []]
    continued = await store.get("ann", behind.id)
    assert (continued.title, continued.length, continued.tokens) == ("Renamed", 4, 9)


async def test_usage_arrives_once_beside_the_targets_own(open_ledger, file, url, monkeypatch):
    monkeypatch.setattr(usage_copy, "_ROWS_AT_ONCE", 2)
    old, new = open_ledger(file), open_ledger(url)
    earlier = [row(100, HOUR - 86400 * 90, "idle", user=user) for user in (None, "", ODD_TEXT)]
    await old.exchange(Batch("old", 1, [row(1), *earlier]))
    cursor = (await new.exchange(Batch("new", 0, [], PERIODS))).cursor
    assert "added to the usage: 4" in copy(file, url)
    assert (
        totals_of(await new.exchange(Batch("new", 0, [], PERIODS, cursor)))[DAY, Spender("key", "app")] == 1
    )
    await new.exchange(Batch("new", 1, [row(10)]))
    await old.exchange(Batch("old", 2, [row(1000)]))
    for source, target, added in [(file, url, 1), (file, url, 0), (url, file, 1), (file, url, 0)]:
        assert f"added to the usage: {added}" in copy(source, target)
    for ledger in (old, new):
        assert await ledger.query(ALWAYS) == [{"requests": 6, "prompt_tokens": 1311, "completion_tokens": 0}]
        reading = await ledger.exchange(Batch("reader", 0, [], PERIODS))
        assert totals_of(reading) == {(period, Spender("key", "app")): 1011 for period in PERIODS}
        assert await ledger.last_uses() == {"app": HOUR + 1.5, "idle": earlier[0][1].last_at}


def test_a_source_that_does_not_exist_is_an_error(url, file, tmp_path):
    assert "FROM does not exist" in copy(url, file, status=1)
    assert list(tmp_path.iterdir()) == []
