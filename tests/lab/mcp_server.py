"""A real MCP server, built on the official SDK, in a thread of the test. `with` starts one."""

import asyncio
import threading

import uvicorn
from mcp import types
from mcp.server import Server
from starlette.requests import Request
from starlette.responses import Response

from tests.lab.processes import free_port, wait_for

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


async def weather(city):
    return f"It is 21 degrees in {city}."


class McpServer:
    """A tool is an async function that returns text or a whole result. `legacy` has the older sessions."""

    def __init__(self, tools=None, token=None, page_size=100, legacy=False, json_response=False, schema=CITY):
        self.tools = {"weather": weather} if tools is None else tools
        self.token, self.page_size, self.legacy, self.schema = token, page_size, legacy, schema
        self.calls = []  # (tool, arguments)
        self.requests = []
        self.reply = None  # a Response to give in place of the server's
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/mcp"
        server = Server("lab", on_list_tools=self._list, on_call_tool=self._call)
        self._app = server.streamable_http_app(json_response=json_response)
        config = uvicorn.Config(
            self._handle, port=port, interface="asgi3", log_config=None, timeout_graceful_shutdown=1
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=lambda: asyncio.run(self._server.serve()), daemon=True)

    @property
    def connections(self):
        return len(self._server.server_state.connections)

    def __enter__(self):
        self._thread.start()
        wait_for(lambda: self._server.started, "the MCP server")
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self._server.should_exit = True
        self._thread.join(30)

    async def _handle(self, scope, receive, send):
        app = self._app
        if scope["type"] == "http":
            self.requests.append(request := Request(scope))
            if self.token and request.headers.get("authorization") != f"Bearer {self.token}":
                app = Response(status_code=401)
            elif self.legacy and request.headers.get("mcp-method") == "server/discover":
                app = Response(status_code=400)
            app = self.reply or app
        await app(scope, receive, send)

    async def _list(self, _, params):
        start = int(params.cursor or 0) if params else 0
        end = start + self.page_size
        tools = [
            types.Tool(name=name, description=f"Tells the {name}", input_schema=self.schema)
            for name in list(self.tools)[start:end]
        ]
        return types.ListToolsResult(tools=tools, next_cursor=str(end) if end < len(self.tools) else None)

    async def _call(self, _, params):
        self.calls.append((params.name, params.arguments))
        result = await self.tools[params.name](**params.arguments or {})
        if isinstance(result, str):
            return types.CallToolResult(content=[types.TextContent(text=result)])
        return result
