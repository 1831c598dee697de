"""A contestant in front of two servers of its own, and users who call it."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common.chat import Turn, chat, session
from benchmarks.common.servers import chats_served, loaded, loads, unload_all
from benchmarks.pool.contestants import Contestant
from benchmarks.pool.results import Run
from benchmarks.pool.workloads import MODELS, TOKENS, User, task_prompts
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for

PATIENCE = 300
# No model may expire while the other contestants take their turns.
SETTINGS = {"OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_NUM_PARALLEL": "1", "OLLAMA_KEEP_ALIVE": "24h"}


class Pool:
    def __init__(self, stack: ExitStack, workdir: Path, contestant: Contestant) -> None:
        self.contestant = contestant
        self.servers = [stack.enter_context(Ollama(workdir, SETTINGS, MODELS)) for _ in range(2)]
        self.urls = contestant.start(stack, workdir, self.servers)

    def unload(self) -> None:
        for server in self.servers:
            unload_all(server.url)
        wait_for(lambda: not any(map(loaded, self.urls)), "the contestant to see that its servers are empty")

    def run(self, users: Sequence[User]) -> Run:
        async def everyone() -> list[list[Turn]]:
            return await asyncio.gather(*(self._converse(*user) for user in enumerate(users)))

        loads_before = sum(map(loads, self.servers))
        served_before = [chats_served(server) for server in self.servers]
        chats = asyncio.run(everyone())
        return Run(
            first_turns=[turns[0].first_token for turns in chats],
            follow_ups=[turn.first_token for turns in chats for turn in turns[1:]],
            short=sum(turn.tokens < TOKENS for turns in chats for turn in turns),
            loads=sum(map(loads, self.servers)) - loads_before,
            served=[chats_served(each) - n for each, n in zip(self.servers, served_before, strict=True)],
        )

    async def _converse(self, number: int, user: User) -> list[Turn]:
        messages = [{"role": "system", "content": user.system}]
        turns = []
        async with session(self.contestant.headers(user.id)) as client, asyncio.TaskGroup() as background:
            for index, (pause, question) in enumerate(user.turns):
                await asyncio.sleep(pause)
                messages.append({"role": "user", "content": question})
                url = self.contestant.url(self.urls, number, index)
                turn = (await chat(client, url, user.model, messages, TOKENS, PATIENCE)).completed()
                messages.append({"role": "assistant", "content": turn.text})
                turns.append(turn)
                if user.tasks:
                    url = self.contestant.url(self.urls, number + 1, index)
                    background.create_task(self._ask(url, user, task_prompts(index, question, turn.text)))
        return turns

    async def _ask(self, url: str, user: User, prompts: Sequence[str]) -> None:
        async with session(self.contestant.headers(f"{user.id}-tasks")) as client:
            for prompt in prompts:
                messages = [{"role": "user", "content": prompt}]
                (await chat(client, url, user.model, messages, TOKENS, PATIENCE, stream=False)).completed()
