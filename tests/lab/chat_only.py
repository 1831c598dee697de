"""A server that has only /v1/models and chat completions, made by hiding a real server's other routes."""

import aiohttp
from aiohttp import web

from tests.lab.fake_ollama import FakeOllama

_ROUTES = ("/v1/models", "/v1/chat/completions")


def chat_only_proxy(url: str) -> FakeOllama:
    """Forwards those two routes to `url`, and answers 404 to all others. The fake only lends its listener."""

    async def forward(request: web.Request) -> web.StreamResponse:
        if request.path not in _ROUTES:
            return web.Response(status=404, text="Not Found")
        async with aiohttp.request(request.method, url + request.path, data=await request.read()) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response

    return FakeOllama(intercept=forward)
