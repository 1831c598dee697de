"""Asks the model, runs the tools that it calls, and asks again until it answers."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from corral_gateway.api.agent import limits
from corral_gateway.api.agent.completion import Completion
from corral_gateway.api.agent.toolbox import Toolbox
from corral_gateway.errors import GatewayError
from corral_pool.snapshot import Agent

Messages = list[dict[str, Any]]
Complete = Callable[[Messages, list[dict[str, Any]] | None], Awaitable[Completion]]


@dataclass
class Step:
    tool: str
    arguments: dict[str, Any]
    result: str


@dataclass
class Run:
    """The result of one agent run."""

    output: str = ""
    steps: list[Step] = field(default_factory=list)
    messages: Messages = field(default_factory=list)  # the new ones, in Ollama's form
    notice: str = ""  # the end of `output` that the model did not write, so no stream has had it


async def run_agent(
    complete: Complete, agent: Agent, messages: Sequence[Mapping[str, Any]], max_steps: int | None = None
) -> Run:
    """Runs the agent to its answer. A step is one tool call. Raises a GatewayError."""
    conversation = _Conversation(complete, messages)
    if not agent.mcp_servers:
        return conversation.end(await conversation.call_model(None))
    # The SDK takes a second to import, which would stall every stream.
    await asyncio.to_thread(import_module, "corral_gateway.api.agent.servers")
    from corral_gateway.api.agent.servers import connected

    most = agent.max_steps if max_steps is None else min(max_steps, agent.max_steps)
    try:
        async with asyncio.timeout(limits.RUN_SECONDS) as deadline, connected(agent.mcp_servers) as servers:
            return await conversation.use_tools(Toolbox(servers), most)
    except TimeoutError:
        if not deadline.expired():
            raise
        raise GatewayError(504, f"the agent did not finish within {limits.RUN_SECONDS:g} seconds") from None


class _Conversation:
    def __init__(self, complete: Complete, messages: Sequence[Mapping[str, Any]]) -> None:
        self._complete = complete
        self._start = [dict(message) for message in messages]
        self._run = Run()

    async def call_model(self, tools: list[dict[str, Any]] | None) -> Completion:
        return await self._complete([*self._start, *self._run.messages], tools)

    async def use_tools(self, toolbox: Toolbox, most: int) -> Run:
        run = self._run
        while (completion := await self.call_model(toolbox.definitions or None)).tool_calls:
            # Calls past the limit are left out, so that every call in the transcript has its result.
            calls = completion.tool_calls[: most - len(run.steps)]
            if calls:
                run.messages.append({"role": "assistant", "content": completion.text, "tool_calls": calls})
            for call in calls:
                name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
                result = await toolbox.call(name, arguments)
                run.steps.append(Step(name, arguments, result))
                answers = {"tool_call_id": call["id"]} if call.get("id") else {}
                run.messages.append({"role": "tool", "content": result, "tool_name": name, **answers})
            if len(calls) < len(completion.tool_calls):
                notice = f"[The agent ran out of steps (limit: {most}), so this answer may be incomplete.]"
                return self.end(await self.call_model(None), notice)
        return self.end(completion)

    def end(self, completion: Completion, notice: str = "") -> Run:
        run = self._run
        run.notice = f"\n\n{notice}" if notice and completion.text else notice
        run.output = completion.text + run.notice
        run.messages.append({"role": "assistant", "content": run.output})
        return run
