"""Kinds of conversation, and the requests that each makes."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.fleet.prompts import Prompt, extended
from benchmarks.fleet.server import EMBEDDER, Request

# The segments that conversations share. Their own are numbered from FIRST_PRIVATE.
_PREAMBLE, _TITLE, _TAGS, FIRST_PRIVATE = range(1, 5)
_TASK_TOKENS, _TASK_OUTPUT = 250, 20


@dataclass(frozen=True)
class Workload:
    """The sizes of a kind of conversation, in tokens."""

    name: str
    system_tokens: int  # its own
    input_tokens: int
    output_tokens: int
    pause: float = 0  # mean seconds between turns
    turns: int = 1
    preamble_tokens: int = 0  # the same in every conversation
    streams: bool = True
    unloads: bool = False
    titles: bool = False  # after the first answer, the front end asks for a title and then for tags
    embeds: bool = False


CHAT = Workload("chats", 500, 50, 200, pause=15, turns=8)
AGENT = Workload("agents", 6000, 500, 100, pause=1, turns=8)
ONE_OFF = Workload("one-offs", 500, 50, 200)
PLAIN = replace(ONE_OFF, name="plain one-offs", streams=False)
PREAMBLE = Workload("shared preamble", 0, 300, 100, preamble_tokens=4000)
TITLED = replace(CHAT, name="chats with titles", titles=True)
EMBEDDINGS = Workload("embeddings", 0, 1000, 0, turns=8, streams=False, embeds=True)
UNLOADING = replace(PLAIN, name="keep_alive 0", unloads=True)


@dataclass(frozen=True)
class Step:
    """A request, which is sent `pause` seconds after the one before it has ended."""

    pause: float
    request: Request
    aside: tuple["Step", ...] = ()  # these follow it too, and the next step does not wait for them


def conversation(
    workload: Workload, model: str, numbers: Iterator[int], rng: random.Random, spread: float = 0.0
) -> list[Step]:
    """The steps of one conversation. `spread` is the sigma of the log-normal factor on its sizes."""

    def size(mean: int) -> int:
        return max(round(mean * rng.lognormvariate(-(spread**2) / 2, spread)), 1) if mean and spread else mean

    if workload.embeds:
        texts = [(next(numbers), size(workload.input_tokens)) for _ in range(workload.turns)]
        return [Step(0, Request(EMBEDDER, (text,), 0, text[0], streams=False)) for text in texts]
    chat, steps = next(numbers), []
    prompt: Prompt = ((_PREAMBLE, workload.preamble_tokens),) if workload.preamble_tokens else ()
    prompt += ((chat, size(workload.system_tokens)),)
    for turn in range(workload.turns):
        pause = workload.pause * rng.expovariate(1) if turn else 0
        asked, output = size(workload.input_tokens), size(workload.output_tokens)
        prompt = extended(prompt, asked)
        request = Request(model, prompt, output, chat, workload.streams, workload.unloads)
        tasks = (_TITLE, _TAGS) if workload.titles and not turn else ()
        steps.append(
            Step(pause, request, tuple(_task(task, model, next(numbers), asked + output) for task in tasks))
        )
        prompt = extended(prompt, output)
    return steps


def _task(task: int, model: str, number: int, tokens: int) -> Step:
    """Open WebUI's request for a title or tags: its instructions, and then the chat as quoted text."""
    prompt = ((task, _TASK_TOKENS), (number, tokens))
    return Step(0, Request(model, prompt, _TASK_OUTPUT, number, streams=False))
