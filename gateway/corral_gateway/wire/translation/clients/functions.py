"""Tools and calls that are wrapped in a `function` object, as Ollama's and OpenAI's chats both have them."""

from collections.abc import Sequence

from msgspec import Raw

from corral_gateway.wire.body import Fields
from corral_gateway.wire.translation import values
from corral_gateway.wire.translation.canonical import Tool, ToolCall
from corral_gateway.wire.translation.values import Reader, Shape


class Function(Shape, frozen=True):
    name: str = ""
    description: Raw = Raw()
    parameters: Raw = Raw()
    arguments: Raw = Raw()
    strict: Raw = Raw()
    index: Raw = Raw()


class _Entry(Shape, frozen=True):
    """A tool, or a call of one."""

    function: Function = Function()
    id: str = ""
    type: str = ""
    index: Raw = Raw()


_entries = Reader(list[_Entry])


def read_tools(fields: Fields) -> Sequence[Tool]:
    """The tools that are functions. A model cannot be offered any other kind."""
    if "tools" not in fields:
        return ()
    return [
        tool(entry.function.name, entry.function.description, entry.function.parameters)
        for entry in _entries(fields["tools"], "tools")
        if entry.function.name or entry.type in ("", "function")
    ]


def tool(name: str, description: Raw, parameters: Raw) -> Tool:
    if not name:
        raise values.invalid("tools", "a tool has no name")
    return Tool(
        name,
        values.text(description, "tools.description"),
        values.json_object(parameters, "tools.parameters"),
    )


def read_calls(calls: Raw) -> Sequence[ToolCall]:
    if not calls:
        return ()
    return [
        ToolCall(call.id, call.function.name, values.arguments(call.function.arguments, "tool_calls"))
        for call in _entries(calls, "tool_calls")
    ]
