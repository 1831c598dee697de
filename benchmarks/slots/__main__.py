"""Four workers on one real Ollama server with four slots: directly, and through a Corral that is not told."""

import asyncio
import random
import time
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

from benchmarks.common.chat import Turn, chat, session
from benchmarks.common.report import positive, print_table
from benchmarks.common.servers import plain_corral
from benchmarks.pool.workloads import facts, question
from tests.lab.ollama import Ollama
from tests.lab.tools import say

MODEL = "smol"
SLOTS = 4
TOKENS = 48
WORDS = 16


@dataclass(frozen=True)
class Sample:
    tokens_per_second: float
    first_tokens: Sequence[float]

    def __str__(self) -> str:
        return f"{self.tokens_per_second:.1f} tokens/s, first tokens at up to {max(self.first_tokens):.2f} s"


async def sample(url: str, seed: str, seconds: float) -> Sample:
    """Each worker sends one request after another. The time runs until the last has finished."""

    async def work(rng: random.Random) -> None:
        async with session() as client:
            while time.perf_counter() - began < seconds:
                messages = [{"role": "user", "content": " ".join([*facts(rng, WORDS), question(rng)])}]
                turns.append((await chat(client, url, MODEL, messages, TOKENS, patience=300)).completed())

    turns: list[Turn] = []
    began = time.perf_counter()
    await asyncio.gather(*(work(random.Random(f"{seed}-{number}")) for number in range(SLOTS)))
    rate = sum(turn.tokens for turn in turns) / (time.perf_counter() - began)
    return Sample(rate, [turn.first_token for turn in turns])


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.slots", description=__doc__)
    parser.add_argument("--warm-up", type=positive, default=60, help="seconds of use first (default: 60)")
    parser.add_argument("--seconds", type=positive, default=12, help="of each sample (default: 12)")
    parser.add_argument("--samples", type=positive, default=2, help="of each way (default: 2)")
    options = parser.parse_args()

    with (
        TemporaryDirectory() as folder,
        Ollama(Path(folder), {"OLLAMA_NUM_PARALLEL": str(SLOTS)}, [MODEL]) as server,
        plain_corral(Path(folder), [server.url]) as gateway,
    ):
        say(f"Using Corral for {options.warm_up} s")
        say(f"Warm-up: {asyncio.run(sample(gateway.url, 'warm-up', options.warm_up))}")
        urls = {"Directly": server.url, "Corral": gateway.url}
        samples: dict[str, list[Sample]] = {name: [] for name in urls}
        for number in range(options.samples):
            # The order alternates, so that a drift in the machine's speed favours neither.
            for name in urls if number % 2 else reversed(urls):
                samples[name].append(asyncio.run(sample(urls[name], str(number), options.seconds)))
                say(f"Sample {number + 1}, {name}: {samples[name][-1]}")

    rates = {name: mean(each.tokens_per_second for each in taken) for name, taken in samples.items()}

    def row(name: str) -> list[object]:
        waits = [seconds for each in samples[name] for seconds in each.first_tokens]
        times = (f"{summary(waits):.2f}" for summary in (mean, median, max))
        return [name, f"{rates[name]:.1f}", f"{rates[name] / rates['Directly']:.2f}", *times, len(waits)]

    head = ["Called", "Tokens a second", "÷ directly", "First token, mean, s", "Median", "Most", "Requests"]
    print_table(head, map(row, samples))


if __name__ == "__main__":
    main()
