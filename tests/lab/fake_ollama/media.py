"""The routes that only some releases have. The newer ones answer in the shapes that the SDKs expect."""

import asyncio
import base64
import email
import json
from collections.abc import Iterable

from aiohttp import web

from tests.lab.fake_ollama.prompts import Body
from tests.lab.fake_ollama.replies import TIME, Refusal
from tests.lab.fake_ollama.script import PROMPT_TOKENS, Script, Seen, passed

IMAGE = base64.b64encode(b"\x89PNG\r\n\x1a\n not much of a picture").decode()
SOUND = b'RIFF\r\n\n\ndata: {"error":"x"}\n\n\x00\xff'  # with all that a reader of frames would trip over
_LINES = "application/x-ndjson"


def fields_of(seen: Seen) -> Body:
    """A request's JSON, or on the routes that take a form, its fields of text."""
    if "/audio/tran" not in seen.path:
        try:
            return seen.body
        except ValueError:
            raise Refusal(400, "invalid character '-' in numeric literal") from None
    form = email.message_from_bytes(
        b"Content-Type: %s\n\n%s" % (seen.headers["Content-Type"].encode(), seen.raw)
    )
    texts = (part for part in form.get_payload() if not part.get_filename())
    return {part.get_param("name", header="Content-Disposition"): part.get_payload() for part in texts}


async def answer(request: web.Request, body: Body, script: Script) -> web.StreamResponse:
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": script.tokens}
    match request.path.rpartition("/")[2]:
        case "systemone":
            answers = {name: {"type": "noul", "noul": 0.75} for name in body.get("questions") or ()}
            return web.json_response({"model": body["model"], "answers": answers, "usage": usage})
        case "compact":
            head = {"id": "resp_1", "object": "response.compaction", "created_at": 1}
            item = {"id": "cmp_1", "type": "compaction", "encrypted_content": "so far"}
            return web.json_response(head | {"output": [item], "usage": usage})
        case "translations":
            return web.json_response({"text": "".join(map(script.text, range(script.tokens)))})
        case "speech":
            return await _stream(request, "audio/wav", [SOUND] * script.tokens, script)
        case "generate":
            return await _draw(request, body, script)
    # Ollama has sent its headers with the first step, as if the answer were a stream.
    return await _stream(request, _LINES, _lines([{"created": 1, "data": [{"b64_json": IMAGE}]}]), script)


async def _draw(request: web.Request, body: Body, script: Script) -> web.StreamResponse:
    head = {"model": body["model"], "created_at": TIME, "response": ""}
    last = head | {"done": True, "done_reason": "stop", "image": IMAGE}
    if body.get("stream") is False:
        return web.json_response(last)
    steps = [head | {"done": False, "completed": n + 1, "total": script.tokens} for n in range(script.tokens)]
    return await _stream(request, _LINES, _lines([*steps, last]), script)


def _lines(objects: Iterable[Body]) -> list[bytes]:
    return [json.dumps(each).encode() + b"\n" for each in objects]


async def _stream(request: web.Request, kind: str, parts: list[bytes], script: Script) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": kind})
    await response.prepare(request)
    for part in parts if script.ending != "silent" else ():
        await response.write(part)
        await asyncio.sleep(script.pause)
        await passed(script.gate)
    if script.ending == "cut" and request.transport:
        request.transport.close()
    return response
