"""Connections to MCP servers. Each run has its own, so no state passes from one caller to another."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from corral_gateway.api.agent import limits
from corral_gateway.api.agent.toolbox import Tool
from corral_gateway.api.agent.transport import McpHttpClient
from corral_gateway.errors import GatewayError
from corral_pool.snapshot import McpServer

_LONGEST_CAUSE = 500

# These loggers are silenced: they quote session ids, and the messages that they cannot parse.
for _name in ("mcp", "client", "httpx2"):
    logging.getLogger(_name).setLevel(logging.CRITICAL + 1)


class _BadToolList(Exception):
    """A server's list of tools is unusable. The text says why."""


@asynccontextmanager
async def connected(specs: Sequence[McpServer]) -> AsyncIterator[list["Server"]]:
    for spec in specs:
        if not spec.url:
            raise GatewayError(503, f"MCP server {spec.name} has no token: see the ModelRoute's status")
    servers = [Server(spec) for spec in specs]
    # In tasks of their own, the SDK's task groups can neither cancel the run nor wrap its errors.
    tasks = [asyncio.create_task(server.run()) for server in servers]
    try:
        for server in servers:
            await server.opened()
        yield servers
    finally:
        for server in servers:
            server.close()
        await asyncio.wait(tasks)  # which leaves them to finish closing if this is cancelled again


class Server:
    """One run's connection to one MCP server."""

    def __init__(self, spec: McpServer) -> None:
        self.name = spec.name
        self.tools: dict[str, Tool] = {}
        self._spec = spec
        self._http = McpHttpClient(spec.token)
        self._client: Client | None = None
        self._failure = "the connection has closed"
        self._connect_done = asyncio.Event()
        self._lifetime = anyio.CancelScope()

    async def run(self) -> None:
        """Connects, and stays connected until `close`."""
        transport = streamable_http_client(
            self._spec.url, http_client=self._http, max_sse_event_size=None, keep_open_on_network_error=True
        )
        try:
            async with self._http:
                with self._lifetime:
                    async with Client(transport, cache=None, validate_tool_results=False) as client:
                        self.tools = await self._list(client)
                        self._client = client
                        self._connect_done.set()
                        await anyio.sleep_forever()
        except Exception as error:
            self._failure = self._cause(error)
        finally:
            self._client = None
            self._connect_done.set()

    async def opened(self) -> None:
        start = f"MCP server {self.name} cannot be used"
        try:
            await asyncio.wait_for(self._connect_done.wait(), limits.CONNECT_SECONDS)
        except TimeoutError:
            raise GatewayError(
                504, f"{start}: no list of tools in {limits.CONNECT_SECONDS:g} seconds"
            ) from None
        if self._client is None:
            raise GatewayError(502, f"{start}: {self._failure}")

    def close(self) -> None:
        self._lifetime.cancel()

    async def call(self, tool: str, arguments: dict[str, Any]) -> str:
        start = f"Error: the call to MCP server {self.name} failed"
        if self._client is None:
            return f"{start}: {self._failure}"
        self._http.failure = ""
        try:
            async with asyncio.timeout(limits.CALL_SECONDS):
                result = await self._client.call_tool(tool, arguments)
        except TimeoutError:
            return f"{start}: no result in {limits.CALL_SECONDS:g} seconds"
        except Exception as error:
            return f"{start}: {self._cause(error)}"
        return self._without_token(("Error: " if result.is_error else "") + _text_of(result))

    async def _list(self, client: Client) -> dict[str, Tool]:
        allowed, tools, cursor = self._spec.tools, {}, None
        for _ in range(limits.LIST_PAGES):
            page = await client.list_tools(cursor=cursor)
            if self._http.received > limits.REPLY_BYTES:
                raise _BadToolList(f"its list of tools is over {limits.REPLY_BYTES // 2**20} MiB")
            for tool in page.tools:
                if allowed is None or tool.name in allowed:
                    tools[tool.name] = Tool(tool.description or "", tool.input_schema)
            if not (cursor := page.next_cursor):
                break
        else:
            raise _BadToolList(f"its list of tools has over {limits.LIST_PAGES} pages")
        if missing := [name for name in allowed or () if name not in tools]:
            raise _BadToolList(f"it has no tool named {', '.join(missing)}")
        return tools

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error.__cause__, httpx2.ConnectError):
            cause = f"it cannot be reached ({error.__cause__})"
        elif isinstance(error, MCPError | _BadToolList):
            cause = f"{self._http.failure} ({error})" if self._http.failure else str(error)
        else:  # its text may quote a part of the token, which would not be found
            cause = self._http.failure or f"its reply cannot be used ({type(error).__name__})"
        return self._without_token(cause)[:_LONGEST_CAUSE]

    def _without_token(self, text: str) -> str:
        return text.replace(self._spec.token, "[token]") if self._spec.token else text


def _text_of(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_part_text, result.content))


def _part_text(part: types.ContentBlock) -> str:
    match part:
        case (
            types.TextContent(text=text)
            | types.EmbeddedResource(resource=types.TextResourceContents(text=text))
        ):
            return text
        case types.ResourceLink():
            return f"{part.name}: {part.uri}"
    return f"[Left out: {part.type} content that is not text.]"
