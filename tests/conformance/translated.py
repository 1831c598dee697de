"""The /v1 routes, which Corral translates to /api itself and Ollama in its own way."""

import copy

import pytest

from tests.conformance.inference import (
    CALL,
    CITY,
    FUNCTION,
    MESSAGES,
    PROMPT,
    TOOLS,
    VALID,
    both_ways,
    changed,
)
from tests.conformance.shapes import V1_JSON, Seen, shape
from tests.conformance.table import Differs, labelled

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES, ANTHROPIC = "/v1/responses", "/v1/messages"

_UNREAD = labelled(V1_JSON)
_TOOLS = {"model": "smol-tools"}
_THINKER = {"model": "smol-think"}
_FLAT_TOOL = {"type": "function", **FUNCTION}
_ANTHROPIC_TOOL = {"name": "weather", "description": FUNCTION["description"], "input_schema": CITY}
_OSLO = '{"city": "Oslo"}'
_CACHED = {"cache_control": {"type": "ephemeral"}}


def _text(text, kind="text", **more):
    return {"type": kind, "text": text, **more}


def _user(content):
    return {"role": "user", "content": content}


def _calling(arguments=_OSLO):
    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "sun"}
    return [*MESSAGES, {"role": "assistant", "content": None, "tool_calls": [call]}, result]


def _forced(schema):
    return {
        "max_output_tokens": 60,
        "text": {"format": {"type": "json_schema", "name": "x", "schema": schema}},
    }


def _chat(name, **changes):
    return pytest.param(VALID[CHAT] | changes, id=name)


CHATS = [
    _chat("system messages", messages=[{"role": "system", "content": "Be brief"}, *MESSAGES] * 2),
    _chat("parts", messages=[_user([_text("One"), _text("Two", **_CACHED)])]),
    _chat("keys in any case", messages=[{"Role": "USER", "CONTENT": 'é\n"🐎"', "name": None}]),
    _chat("a tool's result", **_TOOLS, tools=TOOLS, messages=_calling()),
    _chat("an empty last message", messages=[*MESSAGES, {"role": "assistant", "content": ""}]),
    _chat(
        "thinking",
        **_THINKER,
        messages=[*MESSAGES, {"role": "assistant", "content": "Cows", "reasoning": "Hm"}, _user("More")],
    ),
    _chat("thinking off", **_THINKER, reasoning={"effort": "none"}),
]


def _conversation(name, path, **changes):
    return pytest.param(path, VALID[path] | changes, id=f"{path} {name}")


_TOOL_USE = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}}
_RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [_text("sun"), _text(" and rain")]}
_SEARCH = [
    {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "cows"}},
    {
        "type": "web_search_tool_result",
        "tool_use_id": "s1",
        "content": [{"type": "web_search_result", "title": "Cows", "url": "https://cows.test"}],
    },
]
_THOUGHT = {
    "type": "reasoning",
    "summary": [_text("Hm, cows", "summary_text")],
    "encrypted_content": "Hm, cows",
}

CONVERSATIONS = [
    _conversation("a prompt", COMPLETIONS),
    _conversation("an empty text", EMBEDDINGS, input=""),
    _conversation(
        "as Claude Code sends it",
        ANTHROPIC,
        **_TOOLS,
        system=[_text("Be brief. "), _text("Be kind.", **_CACHED)],
        tools=[_ANTHROPIC_TOOL | _CACHED],
        metadata={"user_id": "u"},
        thinking={"type": "adaptive"},
        output_config={"effort": "high"},
        context_management={"edits": []},
        messages=[
            _user([_text("One"), _text("Two", citations=None)]),
            {"role": "system", "content": "Mind the time"},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, _TOOL_USE]},
            _user([_RESULT, _text("Go on", **_CACHED)]),
        ],
    ),
    _conversation(
        "an earlier search",
        ANTHROPIC,
        **_TOOLS,
        messages=[*MESSAGES, {"role": "assistant", "content": _SEARCH}, _user("More")],
    ),
    _conversation(
        "thinking",
        ANTHROPIC,
        **_THINKER,
        messages=[
            *MESSAGES,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm, cows"}, _text("Cows")]},
            _user("More"),
        ],
    ),
    _conversation(
        "as Codex sends it",
        RESPONSES,
        **_TOOLS,
        instructions="Be brief",
        tools=[_FLAT_TOOL | {"strict": False}],
        tool_choice="auto",
        parallel_tool_calls=False,
        reasoning=None,
        store=False,
        include=["reasoning.encrypted_content"],
        prompt_cache_key="k",
        input=[
            {"type": "message", "role": "user", "content": [_text("One", "input_text")] * 2},
            {"role": "assistant", "content": [_text("Let me see", "output_text")], "phase": "commentary"},
            {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": _OSLO},
            {"type": "function_call_output", "call_id": "c1", "output": "sun"},
        ],
    ),
    _conversation(
        "reasoning",
        RESPONSES,
        **_THINKER,
        input=[*MESSAGES, _THOUGHT, {"role": "assistant", "content": "Cows"}, _user("More")],
    ),
]


def _with_choice(id_, **changes):
    def corrals(ollamas):
        body = copy.deepcopy(ollamas.body)
        body["choices"][0] |= changes
        return ollamas._replace(body=body)

    return Differs(id_, corrals)


_COUNTS = dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), 0)
_CHOICE = {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "length"}
_HEAD = {"id": "", "object": "chat.completion", "created": 0, "system_fingerprint": "", "model": "smol"}
_ANSWERED = Seen(200, V1_JSON, shape(_HEAD | {"choices": [_CHOICE], "usage": _COUNTS}))
_ERROR = {"message": "string", "type": "invalid_request_error", "param": "null", "code": "null"}
_COW = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "a cow"}}}}
_IMAGE_URL = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/cow.png"}}

CASES = [
    *both_ways("logprobs", CHAT, {"logprobs": True, "top_logprobs": 2}, says='"top_logprobs"'),
    *both_ways("json", CHAT, {"response_format": {"type": "json_object"}}, says="{"),
    changed("a stop", CHAT, {"stop": " ", "max_tokens": 20}, says='"finish_reason":"stop"'),
    changed("stops", ANTHROPIC, {"stop_sequences": [" "], "max_tokens": 20}, says="end_turn"),
    changed("nulls", CHAT, dict.fromkeys(("tools", "stop", "seed", "response_format", "reasoning", "n"))),
    changed("nulls", EMBEDDINGS, {"encoding_format": None, "dimensions": None}),
    changed("fields of /api", CHAT, {"options": {"num_predict": 1}, "n": 2}, says='"completion_tokens":3'),
    *both_ways("no prompt", COMPLETIONS, {"prompt": ""}, says='"load"'),
    *both_ways("thinking on a model that cannot", ANTHROPIC, {"thinking": {"type": "enabled"}}),
    changed("an effort on a model that cannot think", ANTHROPIC, {"output_config": {"effort": "high"}}),
    changed("an effort", ANTHROPIC, _THINKER | {"output_config": {"effort": "low"}}, says='"thinking"'),
    *both_ways("a whole answer", RESPONSES, _forced({"const": "a cow"}), says='"status":"completed"'),
    *both_ways(
        "tool call", RESPONSES, _TOOLS | _forced(CALL) | {"tools": [_FLAT_TOOL]}, says="function_call"
    ),
    changed("settings", RESPONSES, {"instructions": "Be brief", "top_p": 0.5, "truncation": "disabled"}),
    changed(
        "max_completion_tokens",
        CHAT,
        _COW | {"max_tokens": None, "max_completion_tokens": 2},
        differs=_with_choice("more-fields", finish_reason="length"),
    ),
    changed(
        "logprobs",
        COMPLETIONS,
        {"logprobs": 0, "max_tokens": 1},
        differs=_with_choice(
            "more-fields",
            logprobs=shape({"tokens": [""], "token_logprobs": [0], "top_logprobs": [{}], "text_offset": [0]}),
        ),
    ),
    changed(
        "arguments as an object",
        CHAT,
        {"messages": _calling({"city": "Oslo"})},
        400,
        differs=Differs("more-input", _ANSWERED),
    ),
    changed(
        "an earlier response",
        RESPONSES,
        {"previous_response_id": "resp_1"},
        differs=Differs("not-stored", Seen(400, V1_JSON, {"error": _ERROR}), "previous_response_id"),
    ),
    changed("a suffix", COMPLETIONS, {"suffix": "."}, 400, "does not support insert"),
    changed("no tools", ANTHROPIC, {"tools": [_ANTHROPIC_TOOL]}, 400, "does not support tools"),
    changed("many logprobs", CHAT, {"logprobs": True, "top_logprobs": 21}, 400, "between 0 and 20"),
    *(
        changed(name, path, changes, 400, says, differs=_UNREAD)
        for name, path, changes, says in [
            ("no content", CHAT, {"messages": [{"role": "user"}]}, "invalid message content type"),
            ("an unknown part", CHAT, {"messages": [_user([{"type": "file"}])]}, "invalid message format"),
            ("an image by URL", CHAT, {"messages": [_user([_IMAGE_URL])]}, "image URLs are not"),
            ("broken arguments", CHAT, {"messages": _calling("{")}, "invalid tool call arguments"),
            ("an unknown effort", CHAT, {"reasoning_effort": "heroic"}, "heroic"),
            ("a text for max_tokens", CHAT, {"max_tokens": "3"}, "max_tokens"),
            ("a text for tools", CHAT, {"tools": "weather"}, "tools"),
            ("an unknown encoding", EMBEDDINGS, {"encoding_format": "hex"}, "encoding_format"),
            ("an empty list", EMBEDDINGS, {"input": []}, "invalid input"),
            ("an unknown item", RESPONSES, {"input": [{"type": "riddle"}]}, "unknown input item type"),
            ("a file", RESPONSES, {"input": [_user([{"type": "input_file"}])]}, "file"),
            ("a number for input", RESPONSES, {"input": 7}, "input"),
            ("zero tokens", ANTHROPIC, {"max_tokens": 0}, "must be positive"),
            ("a call with no id", ANTHROPIC, {"messages": [_user([_TOOL_USE | {"id": ""}])]}, "'id'"),
            (
                "an image by URL",
                ANTHROPIC,
                {"messages": [_user([{"type": "image", "source": {"type": "url"}}, _text(PROMPT)])]},
                "base64",
            ),
        ]
    ),
]
