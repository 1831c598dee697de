"""One prompt as the body of each API."""

import json
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.common.replies import Json

_DATA_URL = "data:image/jpeg;base64,"


class Step(NamedTuple):
    """An agent's call of a tool."""

    id: str
    tool: str
    arguments: Json
    result: str


class Prompt(NamedTuple):
    system: str
    question: str
    image: str = ""  # in base64
    tools: tuple[Json, ...] = ()  # each with its name, description and parameters
    steps: tuple[Step, ...] = ()


def _chat(prompt: Prompt, question: Json, write_arguments: Callable[[Json], object]) -> Json:
    """What Ollama's and OpenAI's chats have in common."""
    messages: list[Json] = [{"role": "system", "content": prompt.system}] if prompt.system else []
    messages.append({"role": "user", **question})
    for step in prompt.steps:
        function = {"name": step.tool, "arguments": write_arguments(step.arguments)}
        calls = [{"id": step.id, "type": "function", "function": function}]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": step.id, "content": step.result})
    return {"messages": messages, "tools": [{"type": "function", "function": tool} for tool in prompt.tools]}


def _images(prompt: Prompt) -> Json:
    return {"images": [prompt.image]} if prompt.image else {}


def _ollama(prompt: Prompt) -> Json:
    return _chat(prompt, {"content": prompt.question, **_images(prompt)}, dict)


def _openai(prompt: Prompt) -> Json:
    image = {"type": "image_url", "image_url": {"url": _DATA_URL + prompt.image}}
    parts = [{"type": "text", "text": prompt.question}, image]
    return _chat(prompt, {"content": parts if prompt.image else prompt.question}, json.dumps)


def _anthropic(prompt: Prompt) -> Json:
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": prompt.image}}
    question = [{"type": "text", "text": prompt.question}, *([image] if prompt.image else [])]
    messages: list[Json] = [{"role": "user", "content": question}]
    for step in prompt.steps:
        call = {"type": "tool_use", "id": step.id, "name": step.tool, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.id, "content": step.result}
        messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    tools = [
        {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
        for tool in prompt.tools
    ]
    return {"max_tokens": 4096, "system": prompt.system, "messages": messages, "tools": tools}


def _responses(prompt: Prompt) -> Json:
    image = {"type": "input_image", "image_url": _DATA_URL + prompt.image}
    question = [{"type": "input_text", "text": prompt.question}, *([image] if prompt.image else [])]
    items: list[Json] = [{"role": "user", "content": question}]
    for step in prompt.steps:
        arguments = json.dumps(step.arguments)
        items.append({"type": "function_call", "call_id": step.id, "name": step.tool, "arguments": arguments})
        items.append({"type": "function_call_output", "call_id": step.id, "output": step.result})
    tools = [{"type": "function", **tool} for tool in prompt.tools]
    return {"instructions": prompt.system, "input": items, "tools": tools}


_WRITERS: dict[str, Callable[[Prompt], Json]] = {
    "/api/chat": _ollama,
    "/api/generate": lambda prompt: {"system": prompt.system, "prompt": prompt.question, **_images(prompt)},
    "/v1/chat/completions": _openai,
    "/v1/messages": _anthropic,
    "/v1/responses": _responses,
    "/v1/chat": lambda prompt: {"system": prompt.system, "input": prompt.question},
    "/v1/agent/run": lambda prompt: {"input": prompt.system + prompt.question},
}


def body_of(path: str, prompt: Prompt) -> Json:
    """All but the model, and whether to stream."""
    return {name: value for name, value in _WRITERS[path](prompt).items() if value}
