"""How streamed chats end when one of three real Ollama servers is killed, frozen or restarted.

The model recites a known story, so an answer counts as complete only if it is that story to the letter.
Every server has the prompt cached, so a pause is the time to notice the fault and to get a slot.
"""

import asyncio
import math
import time
from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from aiohttp import ClientSession

from benchmarks.common.chat import Outcome, Turn, chat, session
from benchmarks.common.cost import process_tree
from benchmarks.common.nginx import Nginx
from benchmarks.common.report import add_names, positive, print_table
from benchmarks.common.servers import plain_corral
from tests.lab.corral import Gateway
from tests.lab.ollama import Ollama
from tests.lab.templates import STORY, prompt_for
from tests.lab.tools import say

MODEL = "smol-q8"
SERVERS = 3
USERS = 6  # two for each slot, so the fault meets both a stream and a request that waits
MESSAGES = [{"role": "user", "content": prompt_for(STORY)}]
TOKENS = 64  # more than the story has
FAULT_AT = 2
LOAD_AFTER = 6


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


async def tell(client: ClientSession, url: str, patience: float, turn: Turn | None = None) -> Turn:
    turn = await chat(client, url, MODEL, MESSAGES, TOKENS, patience, turn)
    if turn.outcome is Outcome.COMPLETE and turn.text != STORY:
        turn.outcome, turn.error = Outcome.WRONG, repr(turn.text)
    return turn


async def warm(url: str) -> None:
    """Loads the model and caches the prompt, and checks that the server tells the story by itself."""
    async with session() as client:
        (await tell(client, url, patience=120)).completed()


async def endure(url: str, fault: Callable[[Ollama], None], victim: Ollama, patience: int) -> list[Turn]:
    turns: list[Turn] = []
    current = [Turn() for _ in range(USERS)]
    end = math.inf

    async def user(number: int) -> None:
        async with session() as client:
            while time.monotonic() < end:
                turn = await tell(client, url, patience, current[number])
                current[number] = Turn()
                turns.append(turn)
                if turn.error:
                    say(f"{turn.outcome.value}: {turn.error}")
                    await asyncio.sleep(0.1)

    async def strike() -> None:
        nonlocal end
        await asyncio.sleep(FAULT_AT)
        # Each server has one slot, so with this many streams the victim is in the middle of one.
        latest = time.monotonic() + 10
        while sum(map(under_way, current)) < SERVERS and time.monotonic() < latest:
            await asyncio.sleep(0.005)
        end = time.monotonic() + LOAD_AFTER
        await asyncio.to_thread(fault, victim)

    await asyncio.gather(strike(), *(user(number) for number in range(USERS)))
    return turns


def under_way(turn: Turn) -> bool:
    """Whether it has begun, and has too far to go to end before a signal lands."""
    return 0 < len(turn.text) < 0.85 * len(STORY)


def row(turns: Sequence[Turn]) -> list[object]:
    outcomes = Counter(turn.outcome for turn in turns)
    pause = max((turn.pause for turn in turns if turn.outcome is Outcome.COMPLETE), default=math.nan)
    return [*(outcomes[outcome] for outcome in Outcome), f"{pause:.1f} s"]


def resumed(gateway: Gateway | Nginx) -> int:
    """For Corral, 0 means that the fault met no stream, and that the row shows nothing."""
    return (
        int(gateway.metric("corral_resumes_total", outcome="resumed")) if isinstance(gateway, Gateway) else 0
    )


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    add_names(parser, "--only", CONTESTANTS)
    add_names(parser, "--fault", FAULTS)
    parser.add_argument(
        "--patience", type=positive, default=30, help="seconds until a request counts as hung (default: 30)"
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
                    asyncio.run(warm(server.start().url))
                with CONTESTANTS[name](workdir, [server.url for server in servers]) as gateway:
                    try:
                        turns = asyncio.run(endure(gateway.url, FAULTS[fault], victim, options.patience))
                    finally:
                        victim.kill()
                    rows.append([fault, name, *row(turns), resumed(gateway)])
    endings = [outcome.value for outcome in Outcome]
    print_table(["One server is", "Gateway", *endings, "Longest pause in a complete answer", "Resumed"], rows)


if __name__ == "__main__":
    main()
