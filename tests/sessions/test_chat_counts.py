"""What a turn counts, and what it logs."""

import json

from aiohttp import web

from tests.gateway.pools import endpoint
from tests.lab.fake_ollama import Script
from tests.sessions.chats import events, said, say


def test_a_turn_is_one_call_and_its_thinking_fills_no_context(serve, fake):
    server, calls = fake(), []

    async def think(request):
        if request.path != "/api/chat":
            return None
        calls.append(body := await request.json())
        message = {"role": "assistant", "content": "word" * 100, "thinking": "hmm " * 900}
        line = {"model": body["model"], "message": message, "done": True, "done_reason": "stop"}
        line |= {"prompt_eval_count": 10, "eval_count": 1000}
        return web.Response(text=json.dumps(line) + "\n", content_type="application/x-ndjson")

    server.intercept = think
    pool = serve(endpoint("a", server), sessions=True)
    chat = said(pool)
    assert [(call["truncate"], call["shift"]) for call in calls] == [(False, False)]
    assert pool.metric("corral_requests_total") == 1
    assert (chat["usage"]["total_tokens"], chat["context"]["tokens"]) == (1010, 110)


def test_a_turn_moves_on_from_a_broken_stream_unless_its_client_has_seen_a_part(serve, fake):
    broken, sound = fake(loaded=["m:latest"]), fake(loaded=["m:latest"], script=Script(text="s{} ".format))
    pool = serve(endpoint("broken", broken), endpoint("sound", sound, priority=1), sessions=True)
    assert said(pool)["output"] == "t0 t1 t2 "
    broken.script = Script(ending="cut")
    turn = said(pool)
    assert (turn["output"], turn["usage"]["completion_tokens"]) == ("s0 s1 s2 ", 3)
    assert [name for name, _ in events(say(pool, stream=True).text)] == ["delta"] * 3 + ["error"]
