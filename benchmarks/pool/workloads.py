"""Who says what, and when. A seed fixes both."""

import random
from dataclasses import dataclass

TOKENS = 16
LONGEST_PAUSE = 2.5
MODELS = ("smol", "smol-q8")

_NOUNS = ("river", "garden", "horse", "market", "bridge", "forest", "ship", "village", "tower", "farmer")
_ADJECTIVES = ("old", "quiet", "green", "small", "busy", "cold", "bright", "distant")
_PLACES = ("near", "behind", "beyond", "beside")
_TASK = """\
### Task:
Read the chat below, and write {wanted} for it.
### Guidelines:
- Use the language of the chat, or English if it has several.
- Keep to what the chat is about, and prefer plain words to clever ones.
- Answer with one JSON object, and put no other text before or after it.
### Chat:
USER: {question}
ASSISTANT: {answer}"""


def _thing(rng: random.Random) -> str:
    return f"{rng.choice(_ADJECTIVES)} {rng.choice(_NOUNS)}"


def facts(rng: random.Random, words: int) -> list[str]:
    return [f"The {_thing(rng)} is {rng.choice(_PLACES)} the {_thing(rng)}." for _ in range(words // 8)]


def question(rng: random.Random) -> str:
    """A request for a long text, which keeps the model from stopping before its limit."""
    return f"Write a long story about the {_thing(rng)}."


def task_prompts(turn: int, question: str, answer: str) -> list[str]:
    """What a front end like Open WebUI asks the chat's model after a reply, one prompt after another."""
    wanted = ["three follow-up questions", *(["a short title", "a few tags"] if turn == 0 else [])]
    return [_TASK.format(wanted=each, question=question, answer=answer) for each in wanted]


@dataclass(frozen=True)
class User:
    id: str
    model: str
    system: str
    turns: tuple[tuple[float, str], ...]  # the pause before a question, and the question
    tasks: bool  # whether its front end sends `task_prompts`


@dataclass(frozen=True)
class Workload:
    """The best fixed placement keeps even users on one server, and odd users and tasks on the other."""

    models: tuple[str, ...]  # one for each user
    private_words: int
    shared_words: int = 0  # with which every user's system prompt begins
    tasks: bool = False

    def users(self, seed: str, turns: int) -> list[User]:
        rng = random.Random(seed)
        shared = facts(rng, self.shared_words)

        def user(number: int, model: str) -> User:
            system = " ".join(shared + facts(rng, self.private_words))
            pauses = [0, *(rng.uniform(0, LONGEST_PAUSE) for _ in range(turns - 1))]
            questions = tuple((pause, question(rng)) for pause in pauses)
            return User(f"{seed}-{number}", model, system, questions, self.tasks)

        return [user(*each) for each in enumerate(self.models)]


WORKLOADS = {
    "mixed": Workload(MODELS * 2, private_words=16),
    "chats": Workload((MODELS[0],) * 2, private_words=600),
    "preamble": Workload((MODELS[0],) * 2, private_words=160, shared_words=400),
    # With a second chat, tasks must displace one, and no fixed placement is clearly the best.
    "titles": Workload((MODELS[0],), private_words=320, tasks=True),
}
