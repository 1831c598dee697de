"""A chat template, as the Go text that /api/show gives and as code that renders the same."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tests.lab.fake_ollama.prompts import Body

OPENING, CLOSING = "<think>", "</think>"
ASSISTANT = "<|im_start|>assistant\n"
THINK = "<|im_start|>system\n/think<|im_end|>\n"
TOOLS = "<|im_start|>system\nTools:"
_END = "<|im_end|>\n"


@dataclass(frozen=True)
class Template:
    leaves_open: bool = True  # a last assistant message, so that the model goes on with it
    opens_thinking: Literal["model", "prompt", ""] = ""  # who writes the opening tag, if it can think
    tool_tag: str = "<tool_call>"  # or none, and a call is bare JSON

    @property
    def source(self) -> str:
        think = "{{ if .Think }}" + THINK + "{{ end }}"
        thought = "{{ if .Thinking }}" + _thought("{{ .Thinking }}") + "{{ end }}"
        opening = "{{ if $.Think }}" + OPENING + "\n{{ end }}" if self.opens_thinking == "prompt" else ""
        call = self.call("{{ .Function.Name }}", "{{ .Function.Arguments }}")
        is_last = "(eq (len (slice $.Messages $i)) 1)"
        end = _END + "{{ if " + is_last + " }}" + ASSISTANT + opening + "{{ end }}"
        if self.leaves_open:
            end = "{{ if not (and " + is_last + ' (eq .Role "assistant")) }}' + end + "{{ end }}"
        parts = [
            think if self.opens_thinking else "",
            "{{ if .Tools }}"
            + TOOLS
            + "{{ range .Tools }} {{ .Function.Name }}{{ end }}"
            + _END
            + "{{ end }}",
            "{{ range $i, $_ := .Messages }}<|im_start|>{{ .Role }}\n",
            thought if self.opens_thinking else "",
            "{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}" + call + "{{ end }}{{ end }}",
            end + "{{ end }}",
        ]
        return "".join(parts)

    def call(self, name: str, arguments: str) -> str:
        closing = self.tool_tag.replace("<", "</")
        return f'{self.tool_tag}{{"name": "{name}", "arguments": {arguments}}}{closing}'

    def render(self, messages: Sequence[Body], tools: Sequence[Body], think: bool) -> str:
        prompt = THINK if think else ""
        if tools:
            prompt += TOOLS + "".join(f" {tool['function']['name']}" for tool in tools) + _END
        prompt += _END.join(map(self._turn, _merged(messages)))
        if self.leaves_open and messages[-1]["role"] == "assistant":
            return prompt
        opening = f"{OPENING}\n" if think and self.opens_thinking == "prompt" else ""
        return prompt + _END + ASSISTANT + opening

    def _turn(self, message: Body) -> str:
        thinks = self.opens_thinking and message.get("thinking")
        calls = (
            self.call(
                call["function"]["name"], json.dumps(call["function"]["arguments"], separators=(",", ":"))
            )
            for call in message.get("tool_calls") or ()
        )
        thought = _thought(message["thinking"]) if thinks else ""
        return f"<|im_start|>{message['role']}\n{thought}{message['content']}{''.join(calls)}"


def _thought(text: str) -> str:
    return f"{OPENING}\n{text}{CLOSING}\n\n"


def _merged(messages: Sequence[Body]) -> list[Body]:
    """The messages as Ollama gives them to a template: images as tags, and one for each run of a role."""
    merged: list[Body] = []
    numbers = itertools.count()
    for message in messages:
        tags = "".join(f"[img-{next(numbers)}]" for _ in message.get("images") or ())
        content = tags + (message.get("content") or "")
        if merged and merged[-1]["role"] == message["role"] != "tool":
            merged[-1]["content"] += "\n\n" + content
        else:
            merged.append(message | {"content": content})
    return merged
