"""How streamed chats end when one of three real Ollama servers is killed, frozen or restarted."""

import asyncio
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.common.chat import Outcome, Turn, chat, session
from benchmarks.common.nginx import Nginx
from benchmarks.common.report import add_names, positive, print_table
from benchmarks.common.servers import load, plain_corral, process_tree
from tests.lab.corral import Gateway
from tests.lab.ollama import Ollama
from tests.lab.tools import say

MODEL = "smol-q8"
SERVERS = 3
USERS = 6  # two for each slot, so the fault meets both a stream and a request that waits
TOKENS = 32
FAULT_AT = 2
LOAD_FOR = 8


def freeze(server: Ollama) -> None:
    for process in process_tree(server):
        with suppress(psutil.NoSuchProcess):
            process.suspend()


def restart(server: Ollama) -> None:
    server.stop()
    server.start()


FAULTS: dict[str, Callable[[Ollama], None]] = {"killed": Ollama.kill, "frozen": freeze, "restarted": restart}
CONTESTANTS: dict[str, Callable[[Path, Sequence[str]], Gateway | Nginx]] = {
    "corral": plain_corral,
    "nginx": Nginx,
}


async def endure(
    url: str, fault: Callable[[Ollama], None], victim: Ollama, patience: int
) -> Counter[Outcome]:
    outcomes: Counter[Outcome] = Counter()
    numbers, end = count(), time.monotonic() + LOAD_FOR

    current = [Turn() for _ in range(USERS)]

    async def user(number: int) -> None:
        async with session() as client:
            while time.monotonic() < end:
                messages = [{"role": "user", "content": f"Write a long story about {next(numbers)} horses."}]
                turn = await chat(client, url, MODEL, messages, TOKENS, patience, current[number])
                current[number] = Turn()
                outcomes[turn.outcome] += 1
                if turn.outcome is Outcome.FAILED:
                    say(f"Failed: {turn.error}")
                    await asyncio.sleep(0.1)

    async def strike() -> None:
        await asyncio.sleep(FAULT_AT)
        # Each server has one slot, so with this many streams the victim is in the middle of one.
        latest = time.monotonic() + 3
        while sum(bool(turn.text) for turn in current) < SERVERS and time.monotonic() < latest:
            await asyncio.sleep(0.005)
        await asyncio.to_thread(fault, victim)

    await asyncio.gather(strike(), *(user(number) for number in range(USERS)))
    return outcomes


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    add_names(parser, "--only", CONTESTANTS)
    add_names(parser, "--fault", FAULTS)
    parser.add_argument(
        "--patience", type=positive, default=15, help="seconds until a request counts as hung (default: 15)"
    )
    options = parser.parse_args()

    rows = []
    with TemporaryDirectory() as folder, ExitStack() as stack:
        workdir = Path(folder)
        servers = [stack.enter_context(Ollama(workdir, models=[MODEL])) for _ in range(SERVERS)]
        victim = servers[0]
        for fault in options.fault:
            for name in options.only:
                say(f"{fault}, {name}")
                for server in servers:
                    load(server.start().url, MODEL)
                with CONTESTANTS[name](workdir, [server.url for server in servers]) as gateway:
                    try:
                        outcomes = asyncio.run(endure(gateway.url, FAULTS[fault], victim, options.patience))
                    finally:
                        victim.kill()
                rows.append([fault, name, *(outcomes[outcome] for outcome in Outcome)])
    print_table(["One server is", "Gateway", *(outcome.value for outcome in Outcome)], rows)


if __name__ == "__main__":
    main()
