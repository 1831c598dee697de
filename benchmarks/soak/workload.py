"""The soak's requests, drawn from a seed. Every block of 1,000 has the same mix of endings and sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import count, islice
from random import Random

PATHS = ("/api/chat", "/api/generate", "/v1/chat/completions", "/v1/messages")
BLOCK = 1000
LARGEST = 5_000_000


class Ending(Enum):
    SERVED = "Served"
    BAD_KEY = "401"
    OVER_LIMIT = "429"
    QUEUE_FULL = "503"
    LEFT_QUEUED = "Left while queued"
    LEFT_STREAM = "Left mid-stream"


PER_BLOCK = {
    Ending.SERVED: 400,
    Ending.BAD_KEY: 100,
    Ending.OVER_LIMIT: 100,
    Ending.QUEUE_FULL: 100,
    Ending.LEFT_QUEUED: 150,
    Ending.LEFT_STREAM: 150,
}


@dataclass(frozen=True, slots=True)
class Request:
    number: int
    ending: Ending
    size: int  # of the body, in bytes
    path: str
    image: bool  # whether the body's bulk is an image or text
    stream: bool
    new_connection: bool
    reset: bool  # whether a hang-up is a reset or a close
    lingers: bool  # whether a stream is left at the end of its wave, with many others, or at once


def _sizes(random: Random, number: int) -> list[int]:
    """One of 5 MB, two from 100 kB up to that, a tenth of 4 to 100 kB, and the rest smaller."""

    def between(least: int, most: int, times: int) -> list[int]:
        return [round(least * (most / least) ** random.random()) for _ in range(times)]

    larger = [LARGEST, *between(100_000, LARGEST, 2), *between(4000, 100_000, number // 10)]
    return larger + between(400, 4000, number - len(larger))


def _endless(random: Random) -> Iterator[Request]:
    numbers = count()
    while True:
        block = [(ending, size) for ending, number in PER_BLOCK.items() for size in _sizes(random, number)]
        random.shuffle(block)
        for ending, size in block:
            yield Request(
                next(numbers),
                ending,
                size,
                random.choice(PATHS),
                image=size > 4000 and random.random() < 0.5,
                stream=ending is Ending.LEFT_STREAM or random.random() < 0.5,
                new_connection=random.random() < 0.2,
                reset=random.random() < 0.5,
                lingers=random.random() < 0.5,
            )


def requests(number: int, seed: int) -> Iterator[Request]:
    return islice(_endless(Random(seed)), number)
