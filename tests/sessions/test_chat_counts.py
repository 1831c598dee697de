"""What a turn counts, and what it logs."""

import json

from aiohttp import web

from tests.gateway.pools import endpoint
from tests.lab.fake_ollama import Script
from tests.sessions.chats import events, refusal, said, say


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


def test_a_turn_moves_on_from_a_broken_stream_unless_its_client_has_seen_a_part(serve, fake):
    broken, sound = fake(loaded=["m:latest"]), fake(loaded=["m:latest"], script=Script(text="s{} ".format))
    pool = serve(endpoint("broken", broken), endpoint("sound", sound, priority=1), sessions=True)
    assert said(pool)["output"] == "t0 t1 t2 "
    broken.script = Script(ending="cut")
    turn = said(pool)
    assert (turn["output"], turn["usage"]["completion_tokens"]) == ("s0 s1 s2 ", 3)
    assert [name for name, _ in events(say(pool, stream=True).text)] == ["delta"] * 3 + ["error"]
