"""What a turn counts, and what it logs."""

import json

from aiohttp import web

from tests.gateway.pools import endpoint
from tests.sessions.chats import refusal, said, say


def test_the_load_that_shows_the_context_counts_only_if_it_fails_and_thinking_fills_none(serve, fake):
    server, loads = fake(), []

    async def think(request):
        if request.path != "/api/chat":
            return None
        if not (body := await request.json())["messages"]:
            loads.append(body)
            return web.json_response({"error": "no"}, status=400) if len(loads) == 1 else None
        message = {"role": "assistant", "content": "word" * 100, "thinking": "hmm " * 900}
        line = {"model": body["model"], "message": message, "done": True, "done_reason": "stop"}
        line |= {"prompt_eval_count": 10, "eval_count": 1000}
        return web.Response(text=json.dumps(line) + "\n", content_type="application/x-ndjson")

    server.intercept = think
    pool = serve(endpoint("a", server), sessions=True)
    assert refusal(say(pool)) == (400, "no")
    assert pool.metric("corral_requests_total") == 1
    chat = said(pool)
    assert [load["shift"] for load in loads] == [False, False]
    assert pool.metric("corral_requests_total") == 2
    assert (chat["usage"]["total_tokens"], chat["context"]["tokens"]) == (1010, 110)
