"""Who says what, and when. A seed fixes both."""

import random
from dataclasses import dataclass

TOKENS = 16
LONGEST_PAUSE = 2.5
MODELS = ("smol", "smol-q8")

_NOUNS = ("river", "garden", "horse", "market", "bridge", "forest", "ship", "village", "tower", "farmer")
_ADJECTIVES = ("old", "quiet", "green", "small", "busy", "cold", "bright", "distant")
_PLACES = ("near", "behind", "beyond", "beside")


@dataclass(frozen=True)
class User:
    model: str
    system: str
    turns: tuple[tuple[float, str], ...]  # the pause before a question, and the question


@dataclass(frozen=True)
class Workload:
    """In both workloads, the best placement keeps even users on one server and odd users on the other."""

    models: tuple[str, ...]  # one for each user
    system_words: int

    def users(self, seed: int, turns: int) -> list[User]:
        rng = random.Random(seed)

        def thing() -> str:
            return f"{rng.choice(_ADJECTIVES)} {rng.choice(_NOUNS)}"

        def user(model: str) -> User:
            facts = (
                f"The {thing()} is {rng.choice(_PLACES)} the {thing()}."
                for _ in range(self.system_words // 8)
            )
            pauses = [0, *(rng.uniform(0, LONGEST_PAUSE) for _ in range(turns - 1))]
            # A request for a long text keeps the model from stopping before TOKENS.
            questions = tuple((pause, f"Write a long story about the {thing()}.") for pause in pauses)
            return User(model, " ".join(facts), questions)

        return [user(model) for model in self.models]


WORKLOADS = {
    "mixed": Workload(MODELS * 2, system_words=16),
    "chats": Workload((MODELS[0],) * 2, system_words=600),
}
