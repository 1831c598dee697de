"""Seeded inputs of a realistic shape, and the body that carries them in each API."""

import random
from base64 import b64encode
from itertools import accumulate
from math import hypot
from string import ascii_lowercase

import msgspec

from benchmarks.common.bodies import Prompt, Step
from benchmarks.common.replies import Json

NUMBER = "0000000000"  # starts each prompt, and is replaced in each call so that no two are the same

# Code and prose have what JSON must escape, and what is not ASCII.
_SIGNS = ("\n", "\n    ", '"name":', "(self):", "[i]", "{}", "\\n", "<div>", "a && b", "é", "→", "模型", "🙂")


class Inputs:
    """The same seed gives the same inputs, whichever others are asked for."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        dice = random.Random(seed)
        self._words = ["".join(dice.choices(ascii_lowercase, k=dice.randint(1, 9))) for _ in range(500)]
        for sign in _SIGNS:
            self._words.insert(dice.randint(2, 60), sign)
        self._weights = list(accumulate(1 / rank for rank in range(1, len(self._words) + 1)))

    def _dice(self, kind: str) -> random.Random:
        return random.Random(f"{self._seed} {kind}")

    def _draw(self, dice: random.Random, words: int) -> list[str]:
        return dice.choices(self._words, cum_weights=self._weights, k=words)

    def _text(self, dice: random.Random, characters: int) -> str:
        return " ".join(self._draw(dice, characters // 3 + 1))[:characters]

    def tokens(self, count: int) -> list[str]:
        return [f" {word}" for word in self._draw(self._dice("tokens"), count)]

    def texts(self, count: int) -> list[str]:
        dice = self._dice("texts")
        return [self._text(dice, dice.randint(100, 900)) for _ in range(count)]

    def vectors(self, count: int, dimensions: int) -> list[list[float]]:
        """Of length 1, and with as many digits as Ollama writes."""
        dice = self._dice("vectors")
        vectors = [[dice.gauss() for _ in range(dimensions)] for _ in range(count)]
        lengths = [hypot(*vector) for vector in vectors]
        return [[float(f"{x / length:.8g}") for x in v] for v, length in zip(vectors, lengths, strict=True)]

    def chat(self, size: int) -> Prompt:
        dice = self._dice("chat")
        return Prompt(NUMBER + self._text(dice, size // 4), self._text(dice, size * 3 // 4))

    def image(self, size: int) -> Prompt:
        """A chat with a picture that takes `size` bytes in base64."""
        picture = b"\xff\xd8\xff\xe0" + self._dice("image").randbytes(size * 3 // 4)
        return self.chat(200)._replace(image=b64encode(picture).decode())

    def document(self, size: int) -> Prompt:
        """A question with a long text, which repeats a page."""
        page = self._text(self._dice("document"), min(size, 100_000))
        return self.chat(200)._replace(question=page * (size // len(msgspec.json.encode(page)) or 1))

    def agent(self, size: int) -> Prompt:
        """A coding agent's prompt, with a tool for each 10 kB. Most of it is the results of its calls."""
        dice = self._dice("agent")
        tools = tuple(self._tool(dice, number) for number in range(max(size // 10_000, 1)))
        steps: list[Step] = []
        left = size * 7 // 10
        while left > 0:
            result = self._text(dice, min(int(dice.lognormvariate(7.5, 1.2)), left) + 1)
            arguments = {"field_0": self._text(dice, dice.randint(20, 200)), "field_1": "src/main.py"}
            steps.append(Step(f"call_{len(steps)}", dice.choice(tools)["name"], arguments, result))
            left -= len(result)
        return self.chat(size // 20)._replace(tools=tools, steps=tuple(steps))

    def _tool(self, dice: random.Random, number: int) -> Json:
        fields = {
            f"field_{index}": {"type": "string", "description": self._text(dice, dice.randint(30, 120))}
            for index in range(dice.randint(2, 8))
        }
        return {
            "name": f"tool_{number}",
            "description": self._text(dice, dice.randint(200, 1200)),
            "parameters": {"type": "object", "properties": fields, "required": ["field_0"]},
        }
