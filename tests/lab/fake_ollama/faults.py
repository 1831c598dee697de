"""A stream that stops at a chosen byte."""

import asyncio
import socket
import struct

from aiohttp import web

from tests.lab.fake_ollama.script import Fault, Seen, passed

CRASH = "an error was encountered while running the model: unexpected EOF"


async def stream(
    request: web.Request, seen: Seen, lines: list[bytes], fault: Fault | None
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    await response.prepare(request)
    if fault:
        sent, rest = lines[: fault.lines], b"".join(lines[fault.lines :])
        await response.write(b"".join(sent) + rest[: fault.bytes])
        seen.sent_tokens = len(sent)
        await passed(fault.gate)
        if fault.how != "paused":
            await _fail(request, response, fault)
            return response
        lines = [rest[fault.bytes :]]
    seen.open = False  # Ollama's slot is free by the time it says so
    for line in lines:
        await response.write(line)
    return response


async def _fail(request: web.Request, response: web.StreamResponse, fault: Fault) -> None:
    if fault.how == "crashed":
        await response.write(b'{"error":"%s"}\n' % CRASH.encode())
    elif fault.how == "hung":
        await asyncio.Event().wait()
    elif fault.how != "ended" and (transport := request.transport):
        if fault.how == "reset":
            linger = struct.pack("ii", 1, 0)
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        transport.close()
