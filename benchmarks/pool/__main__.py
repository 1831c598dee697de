"""Mean first-token time of follow-up turns on two real Ollama servers that each hold one model."""

import asyncio
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from benchmarks.common.chat import Outcome, Turn, chat, session
from benchmarks.common.report import add_names, positive, print_table
from benchmarks.common.servers import unload_all
from benchmarks.pool.contestants import BEST, CONTESTANTS, Contestant
from benchmarks.pool.workloads import MODELS, TOKENS, WORKLOADS, User
from tests.lab.ollama import Ollama
from tests.lab.tools import say

YARDSTICKS = (BEST, "corral")


async def converse(contestant: Contestant, urls: Sequence[str], number: int, user: User) -> list[Turn]:
    messages = [{"role": "system", "content": user.system}]
    turns = []
    async with session() as client:
        for index, (pause, question) in enumerate(user.turns):
            await asyncio.sleep(pause)
            messages.append({"role": "user", "content": question})
            url = contestant.url(urls, number, index)
            turn = await chat(client, url, user.model, messages, TOKENS, patience=300)
            if turn.outcome is not Outcome.COMPLETE:
                raise RuntimeError(f"a turn ended as {turn.outcome.value!r}: {turn.error}")
            messages.append({"role": "assistant", "content": turn.text})
            turns.append(turn)
    return turns


async def follow_ups(contestant: Contestant, urls: Sequence[str], users: Sequence[User]) -> list[Turn]:
    chats = await asyncio.gather(*(converse(contestant, urls, *user) for user in enumerate(users)))
    return [turn for turns in chats for turn in turns[1:]]


def run(contestant: Contestant, workdir: Path, servers: Sequence[str], users: Sequence[User]) -> list[Turn]:
    for url in servers:
        unload_all(url)
    with ExitStack() as stack:
        return asyncio.run(follow_ups(contestant, contestant.start(stack, workdir, servers), users))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.pool", description=__doc__)
    add_names(parser, "--only", CONTESTANTS)
    add_names(parser, "--workload", WORKLOADS)
    parser.add_argument("--runs", type=positive, default=3, help="each with its own seed (default: 3)")
    parser.add_argument("--follow-ups", type=positive, default=5, help="turns after the first (default: 5)")
    options = parser.parse_args()

    means: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    short: defaultdict[tuple[str, str], int] = defaultdict(int)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        workdir, settings = Path(folder), {"OLLAMA_MAX_LOADED_MODELS": "1"}
        servers = [stack.enter_context(Ollama(workdir, settings, MODELS)).url for _ in range(2)]
        for workload in options.workload:
            for seed in range(options.runs):
                users = WORKLOADS[workload].users(seed, 1 + options.follow_ups)
                for name in options.only:
                    turns = run(CONTESTANTS[name], workdir, servers, users)
                    seconds = mean(turn.first_token for turn in turns if turn.first_token)
                    means[workload, name].append(seconds)
                    short[workload, name] += sum(turn.tokens < TOKENS for turn in turns)
                    say(f"{workload}, run {seed + 1}, {name}: {seconds:.2f} s")

    def row(workload: str, name: str) -> list[object]:
        runs = means[workload, name]
        yardsticks = (means.get((workload, other)) for other in YARDSTICKS)
        ratios = [f"{median(runs) / median(other):.2f}" if other else "" for other in yardsticks]
        each = ", ".join(f"{seconds:.2f}" for seconds in runs)
        return [workload, name, f"{median(runs):.2f}", *ratios, each, short[workload, name]]

    print_table(
        [
            "Workload",
            "Placement",
            "First token, s",
            *(f"÷ {other}" for other in YARDSTICKS),
            "Runs",
            f"Turns under {TOKENS} tokens",
        ],
        [row(*key) for key in means],
    )


if __name__ == "__main__":
    main()
