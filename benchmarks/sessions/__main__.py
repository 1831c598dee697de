"""What a turn and a page of the list cost the store, with 100 chats in it and with 100,000."""

import asyncio
import random
import time
from argparse import ArgumentParser
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.common.report import add_names, positive, print_table
from corral_gateway.api.sessions.queries import Queries
from corral_gateway.api.sessions.records import Chat, Message, new_id
from corral_gateway.api.sessions.store import Store
from corral_gateway.storage.database import Database
from corral_gateway.storage.location import locate
from corral_gateway.storage.tables import chats
from corral_gateway.storage.threads import Storage
from tests.lab.postgres import Postgres
from tests.lab.tools import say

FEW = 100
ROUNDS = 100  # one for each of the few chats, so that histories are as long on both sides
PAGE = 20
OWNER = "owner"  # of every chat, which is the hardest case for the list
TURN = [Message("user", "A question. " * 5), Message("assistant", "An answer. " * 20)]
# Through SQLAlchemy, a row at a time, filling would take most of the run.
CLONE = (
    "INSERT INTO corral_messages SELECT c.id, m.position, m.role, m.content, m.tool_calls, m.tool_name"
    " FROM corral_chats c, corral_messages m WHERE m.chat_id = '{0}' AND c.id <> '{0}' ORDER BY c.id"
)


def fill(url: str, count: int) -> list[Chat]:
    stored = [Chat(new_id(), OWNER, "A title", "model", length=2, created_at=1e9 + n) for n in range(count)]
    with closing(Database(locate(url))) as database, database.transaction(write=True) as (connection, now):
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
        for start in range(0, count, 5000):
            batch = [vars(chat) for chat in stored[start : start + 5000]]
            connection.execute(chats.insert().returning(chats.c.id), batch)
        Queries(connection, now).append(stored[0].id, 0, TURN)
        connection.exec_driver_sql(CLONE.format(stored[0].id))
    return stored


async def measure(urls: dict[int, str]) -> dict[str, list[float]]:
    """Median milliseconds for each size. The sizes alternate, so both meet the same noise."""
    picks = {}
    for size, url in urls.items():
        picks[size] = random.Random(0).sample(fill(url, size), ROUNDS)
    storages = {size: Storage(url) for size, url in urls.items()}
    stores = {size: Store(storage, None) for size, storage in storages.items()}

    async def turn(store: Store, chat: Chat) -> None:
        async with store.turn(OWNER, chat.id) as held:
            await held.messages(0)
            await held.commit(TURN, tokens=100)

    works = {
        "a turn": turn,
        "the first page": lambda store, _: store.page(OWNER, PAGE, None),
        "a later page": lambda store, chat: store.page(OWNER, PAGE, f"{chat.created_at}-{chat.id}"),
    }
    times = defaultdict(list)
    for number in range(ROUNDS):
        for name, work in works.items():
            for size, store in stores.items():
                start = time.perf_counter()
                await work(store, picks[size][number])
                times[name, size].append(1000 * (time.perf_counter() - start))
    for part in [*stores.values(), *storages.values()]:
        await part.aclose()
    return {name: [median(times[name, size]) for size in urls] for name in works}


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.sessions", description=__doc__)
    add_names(parser, "--only", ["sqlite", "postgresql"])
    parser.add_argument("--chats", type=positive, default=100_000, help="the larger size (default: 100000)")
    options = parser.parse_args()
    if options.chats <= FEW:
        parser.error(f"--chats must be over {FEW}")
    sizes = FEW, options.chats

    rows = []
    with TemporaryDirectory() as folder:
        for name in options.only:
            say(name)
            if name == "sqlite":
                results = asyncio.run(measure({size: f"{folder}/{size}.db" for size in sizes}))
            else:
                with Postgres(Path(folder)) as server:
                    results = asyncio.run(measure({size: server.new_database() for size in sizes}))
            for work, (few, many) in results.items():
                rows.append([name, work, f"{few:.2f}", f"{many:.2f}", f"{many / few:.2f}"])
    print_table(["Database", "Work", *(f"{size:,} chats, ms" for size in sizes), "Ratio"], rows)


if __name__ == "__main__":
    main()
