"""Models that a test creates on its own servers: smol's weights with another template or a built-in parser.

Unlike those in `models.py`, these templates leave a last assistant message open, so that the model
continues it.

open-tools  accepts tools, and tags a call with <tool_call>
open-bare   accepts tools, and writes a call as bare JSON
open-think  accepts tools and thinking, which it puts between <think> and </think>
"""

import httpx

from tests.lab.ollama import Ollama

CUE = "Say it."
# An answer of 35 tokens that smol recites by wide margins.
STORY = (
    "Seven brown horses left the farm at dawn, crossed a cold river near Zürich, climbed two green hills, "
    "and slept under an old oak until rain woke them."
)

_TOOLS = """\
{{ if .Tools }}<|im_start|>system
You can call these functions:
{{ range .Tools }}{{ .Function }}
{{ end }}<|im_end|>
{{ end }}"""
_CALL = '{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}'
_TAGGED_CALL = f"<tool_call>{_CALL}</tool_call>"


def _template(call: str, thinks: bool = False) -> str:
    return "".join(
        [
            _TOOLS,
            "{{ range $i, $_ := .Messages }}<|im_start|>{{ .Role }}\n",
            "{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}" if thinks else "",
            "{{ .Content }}{{ if .ToolCalls }}{{ range .ToolCalls }}" + call + "{{ end }}{{ end }}",
            "{{ if gt (len (slice $.Messages $i)) 1 }}<|im_end|>\n",
            '{{ else if ne .Role "assistant" }}<|im_end|>\n<|im_start|>assistant\n',
            "{{ if $.Think }}<think>{{ end }}" if thinks else "",
            "{{ end }}{{ end }}",
        ]
    )


TEMPLATES = {
    "open-tools": _template(_TAGGED_CALL),
    "open-bare": _template(_CALL),
    "open-think": _template(_TAGGED_CALL, thinks=True),
}


_JINJA_TURNS = """\
{% if tools %}{{ '<|im_start|>system\\nFunctions:' }}
{%- for tool in tools %} {{ tool.function.name }}{% endfor %}{{ '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] -%}
<call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</call>
{%- endfor %}{{ '<|im_end|>\\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
"""


def jinja_template(opening: str) -> str:
    """A template for llama.cpp, with tools and thinking. `opening` starts the assistant's new turn."""
    return _JINJA_TURNS + opening + "{% endif %}"


def create(server: Ollama, name: str, source: str = "smol", **recipe: object) -> None:
    """Creates one of `TEMPLATES`, or a model with these fields of /api/create, such as `parser`.

    The model gets the same digest on every server.
    """
    body = {"model": name, "from": source, "stream": False, **(recipe or {"template": TEMPLATES[name]})}
    httpx.post(f"{server.url}/api/create", json=body, trust_env=False, timeout=120).raise_for_status()


def messages_for(answer: str) -> list[dict[str, str]]:
    """Earlier turns after which smol, at temperature 0, says `answer` to `CUE`, with any tags in it.

    Each token then wins by a margin that no CPU's rounding closes. Where the template opens the thinking,
    begin `answer` with <think>.
    """
    return [{"role": "user", "content": CUE}, {"role": "assistant", "content": answer}] * 3


def prompt_for(answer: str) -> str:
    """Those turns and the cue as one user's message, which every dialect can send."""
    turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages_for(answer))
    return f"{turns}<|im_start|>user\n{CUE}".removeprefix("<|im_start|>user\n")
