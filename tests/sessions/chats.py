"""Calling the chat routes, and a fake model that counts its prompt."""

import json
from dataclasses import dataclass, field

from aiohttp import web


def say(pool, text="Hello", chat=None, headers=None, **fields):
    if chat:
        fields["session_id"] = chat["session_id"]
    return pool.http.post("/v1/chat", json={"input": text, **fields}, headers=headers)


def said(*args, **fields):
    response = say(*args, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def path(chat):
    return f"/v1/sessions/{chat['session_id']}"


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def events(text):
    """(name, data) of each event, with no comments."""
    assert text.endswith("\n\n")
    blocks = [block.split("\n") for block in text[:-2].split("\n\n") if not block.startswith(":")]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in blocks]


@dataclass
class Counting:
    """An `intercept` that refuses a prompt of over 4,096 tokens, as Ollama does with `truncate: false`."""

    bytes_per_token: int = 4
    summary: str = "THE SUMMARY"
    tool: str = ""  # to call after each input
    fail_turns: bool = False
    pieces: list = field(default_factory=list)
    turns: list = field(default_factory=list)
    refused: int = 0

    async def __call__(self, request):
        if request.path != "/api/chat" or not (body := await request.json())["messages"]:
            return None
        assert body["truncate"] is body["shift"] is False
        tokens = sum(len(message["content"].encode()) for message in body["messages"]) // self.bytes_per_token
        if tokens > 4096:
            self.refused += 1
            return web.json_response({"error": "the input length exceeds the context length"}, status=400)
        if body["messages"][-1]["content"].endswith("Write only the summary."):
            self.pieces.append(body["messages"][-1]["content"])
            text = self.summary
        elif self.fail_turns:
            return web.json_response({"error": "no"}, status=400)
        else:
            self.turns.append(body["messages"])
            text = "Fine."
        counts = {"prompt_eval_count": tokens, "eval_count": 2, "done": True, "done_reason": "stop"}
        line = {"model": body["model"], "message": {"role": "assistant", "content": text}, **counts}
        if self.tool and body.get("tools") and body["messages"][-1]["role"] == "user":
            call = {"function": {"name": self.tool, "arguments": {"city": "Bern"}}}
            line["message"] |= {"content": "", "tool_calls": [call]}
        return web.Response(text=json.dumps(line) + "\n", content_type="application/x-ndjson")
