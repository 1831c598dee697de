"""An OpenAI-style server that sends comments while it reads the prompt, behind a real gateway."""

import asyncio
import threading

import pytest
from aiohttp import web

from tests.gateway import streams
from tests.gateway.pools import endpoint, route

CHAT = "/v1/chat/completions"


def commenting(until, then):
    """A server's handler, which sends comments until an event is set, and then these bytes."""

    async def answer(request):
        if request.path != CHAT:
            return None
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        while not until.is_set():
            await response.write(b": working\n\n")
            await asyncio.sleep(0.02)
        await response.write(then)
        return response

    return answer


@pytest.mark.parametrize("path", [CHAT, "/api/chat"])
@pytest.mark.parametrize(
    ("then", "answer"),
    [(b"".join(streams.openai_chat(["own"])), "own"), (b"error: it broke\n\ndata: [DONE]\n\n", "t2 ")],
    ids=["answers", "fails"],
)
def test_the_client_sees_them_and_another_server_can_still_answer(fake, serve, path, then, answer):
    seen = threading.Event()
    first = endpoint("first", fake(intercept=commenting(seen, then)), protocol="OpenAI")
    pool = serve(first, endpoint("second", fake(), priority=1))
    with pool.stream(path=path) as reply:
        lines = reply.iter_lines()
        assert (": working" if path == CHAT else '"content":""') in next(lines)
        seen.set()
        rest = "".join(lines)
    assert f'"content":"{answer}"' in rest and "error" not in rest
    assert pool.metric("corral_requests_total", status="200") == 1


def test_they_do_not_meet_the_deadline_for_the_first_token(fake, serve):
    stuck = fake(intercept=commenting(threading.Event(), b""))
    pool = serve(endpoint("a", stuck, protocol="OpenAI"), route("chat", "m", timeouts={"firstByte": "1s"}))
    reply = pool.chat("chat", CHAT, stream=True)
    assert reply.text.startswith(": working\n\n") and "no response for 1 s" in reply.text
    assert pool.metric("corral_requests_total", status="504") == 1
