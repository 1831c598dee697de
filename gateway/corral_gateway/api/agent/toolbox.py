"""The tools of several servers as the model sees them: one list, with one name for each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from corral_gateway.api.agent import limits
from corral_gateway.errors import GatewayError
from corral_pool.resources import MOST_TOOLS


@dataclass(frozen=True)
class Tool:
    description: str
    schema: dict[str, Any]


class ToolServer(Protocol):
    name: str
    tools: dict[str, Tool]  # the allowed ones only

    async def call(self, tool: str, arguments: dict[str, Any]) -> str:
        """Calls a tool, and returns its result as text. A failure is a result too."""


class Toolbox:
    def __init__(self, servers: Sequence[ToolServer]) -> None:
        listed = [(server.name, tool) for server in servers for tool in server.tools]
        if len(listed) > MOST_TOOLS:
            message = f"the route's MCP servers offer {len(listed)} tools, and the limit is {MOST_TOOLS}"
            raise GatewayError(502, f"{message}: choose some in mcpServers[].tools")
        by_name = {server.name: server for server in servers}
        self._tools = {name: (by_name[server], tool) for name, (server, tool) in shown_names(listed).items()}
        self.definitions = [_definition(name, at.tools[tool]) for name, (at, tool) in self._tools.items()]

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        if name not in self._tools:
            return _cut(f"Error: there is no tool named {name}")
        server, tool = self._tools[name]
        return _cut(await server.call(tool, arguments))


def shown_names(listed: Sequence[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """The tools by the names that the model sees. Those that clash become `server_tool`."""
    names = {pair: pair[1] for pair in listed}
    while True:
        uses = Counter(names.values())
        clashing = [pair for pair, name in names.items() if uses[name] > 1 and name == pair[1]]
        if not clashing:
            return {name: pair for pair, name in names.items()}
        names |= {pair: "_".join(pair) for pair in clashing}  # unique, as a server's name has no `_`


def _definition(name: str, tool: Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | _readable(tool.schema)
    return {
        "type": "function",
        "function": {"name": name, "description": tool.description, "parameters": parameters},
    }


def _readable(schema: object) -> dict[str, Any]:
    """A schema without the `true` that JSON Schema allows for "anything", which Ollama refuses."""
    if not isinstance(schema, Mapping):
        return {}
    readable = dict(schema)
    if isinstance(properties := schema.get("properties"), Mapping):
        readable["properties"] = {name: _readable(each) for name, each in properties.items()}
    if isinstance(choices := schema.get("anyOf"), list):
        readable["anyOf"] = [_readable(each) for each in choices]
    return readable


def _cut(result: str) -> str:
    if len(result) <= limits.RESULT_CHARACTERS:
        return result
    mark = f"\n[Cut short: the result has {len(result)} characters.]"
    return result[: limits.RESULT_CHARACTERS - len(mark)] + mark
