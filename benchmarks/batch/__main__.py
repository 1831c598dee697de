"""An embedding batch on four simulated servers and on one, and the wait of a short query meanwhile."""

import random
import time
from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import httpx

from benchmarks.common.report import add_names, print_table
from benchmarks.common.servers import plain_corral
from tests.lab.embedder import Embedder, vector_of
from tests.lab.fake_ollama import FakeOllama
from tests.lab.tools import say

MODEL = "embed:latest"
SECONDS_PER_CALL = 0.02
QUERY = "what does the pool do"
QUERY_PAUSE = 0.3
WORDS = ["a", "of", "the", "pool", "model", "server", "answers", "question", "embeddings"]


class Case(NamedTuple):
    texts: int
    words: tuple[int, int]  # the fewest and the most in a text
    tokens_per_second: tuple[int, ...] = (8000,) * 4  # of each server; the first is the one that runs alone
    samples: int = 1  # more for a time so short that one would show only noise


CASES = {
    "400": Case(400, (100, 200)),
    "4": Case(4, (20, 60), samples=41),
    "32": Case(32, (100, 200)),
    "5000-short": Case(5000, (3, 30)),
    "100-uneven": Case(100, (5, 900)),
    "2000-fast": Case(2000, (100, 200), (80_000,) * 4),
    "400-one-slow": Case(400, (100, 200), (8000, 8000, 8000, 2000)),
}


@contextmanager
def servers(speeds: Sequence[int]) -> Iterator[list[str]]:
    with ExitStack() as stack:
        embedders = (Embedder(1 / speed, SECONDS_PER_CALL) for speed in speeds)
        yield [stack.enter_context(FakeOllama([MODEL], [MODEL], intercept=each)).url for each in embedders]


def embed(client: httpx.Client, texts: list[str]) -> float:
    """The seconds that it took. The vectors must be the right ones."""
    began = time.monotonic()
    response = client.post("/api/embed", json={"model": MODEL, "input": texts})
    seconds = time.monotonic() - began
    if response.raise_for_status().json()["embeddings"] != [vector_of(text) for text in texts]:
        raise SystemExit("the vectors are not those of the texts")
    return seconds


def measure(url: str, texts: list[str], samples: int) -> tuple[float, list[float]]:
    """The batch's seconds, and those of each short query while it runs once more."""
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client, ThreadPoolExecutor() as threads:
        embed(client, [QUERY])  # which opens the connections, and is too short to teach a speed
        seconds = median(embed(client, texts) for _ in range(samples))
        batch = threads.submit(embed, client, texts)
        queries: list[float] = []
        time.sleep(seconds / 10)
        while not (queries and batch.done()):
            queries.append(embed(client, [QUERY]))
            time.sleep(QUERY_PAUSE)
        batch.result()
    return seconds, queries


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.batch", description=__doc__)
    add_names(parser, "--case", CASES)
    parser.add_argument("--seed", type=int, default=1, help="of the texts (default: 1)")
    options = parser.parse_args()

    rows = []
    for name in options.case:
        say(name)
        case, draw = CASES[name], random.Random(options.seed)
        texts = [" ".join(draw.choices(WORDS, k=draw.randint(*case.words))) for _ in range(case.texts)]
        with TemporaryDirectory() as folder, servers(case.tokens_per_second) as urls:
            results = [measure(urls[0], texts, case.samples)]
            for count in (1, len(urls)):
                with plain_corral(Path(folder), urls[:count]) as gateway:
                    results.append(measure(gateway.url, texts, case.samples))
        direct = results[0][0]
        times = [f"{direct:.2f} s", *(f"{took:.2f} s ({took / direct:.2f}×)" for took, _ in results[1:])]  # noqa: RUF001
        rows.append([name, *times, *(f"{median(waits):.2f}, {max(waits):.2f} s" for _, waits in results)])
    places = ["one server, directly", "Corral, one server", "Corral, four servers"]
    print_table(["Batch", *places, *(f"A query (median, most): {place}" for place in places)], rows)


if __name__ == "__main__":
    main()
