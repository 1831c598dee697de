"""Translation neither loses a part of a prompt nor multiplies one."""

import json

import pytest

from corral_gateway.errors import GatewayError
from tests.gateway.pools import HELLO
from tests.gateway.test_canonical_requests import CALL, IMAGE, PNG, message, text
from tests.gateway.translating import CHAT, MESSAGES, PROTOCOLS, RESPONSES, outbound, parsed, sent

CHAT_CALL = {"id": "c", "function": CALL}
ITEM_CALL = {"type": "function_call", "call_id": "c", **CALL}
BLOCK_CALL = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Århus"}}
REASONING = {"type": "reasoning", "summary": [text("Hm", "summary_text")]}
ONE, TWO = message("assistant", "One"), message("assistant", "Two")


def thought(words):
    return {"type": "thinking", "thinking": words}


def read(path, turns, protocol="Ollama"):
    return sent(path, protocol, **{"input" if path == RESPONSES else "messages": turns})["messages"]


@pytest.mark.parametrize(
    ("path", "pieces"),
    [
        (CHAT, [message("assistant", [text("One"), text("Two")], reasoning="Hm", tool_calls=[CHAT_CALL])]),
        (CHAT, [ONE, TWO, message("assistant", None, reasoning="Hm", tool_calls=[CHAT_CALL])]),
        (MESSAGES, [ONE, message("assistant", [thought("Hm"), text("Two"), BLOCK_CALL])]),
        (RESPONSES, [ONE, REASONING, TWO, ITEM_CALL]),
        (RESPONSES, [REASONING, ONE, ITEM_CALL, TWO]),
    ],
)
def test_a_turn_in_pieces_is_one_message(path, pieces):
    call = {"id": "c", "function": {"name": "weather", "arguments": {"city": "Århus"}}}
    assert read(path, pieces) == [message("assistant", "One\n\nTwo", thinking="Hm", tool_calls=[call])]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_plain_assistant_messages_stay_apart(path):
    assert read(path, [ONE, TWO]) == [ONE, TWO]


def test_every_thinking_block_is_kept():
    [turn] = read(MESSAGES, [message("assistant", [thought("Hm"), text("One"), thought("Ah")])])
    assert turn["thinking"] == "Hm\n\nAh"


def test_a_document_keeps_its_title_context_and_images():
    source = {"type": "content", "content": [text("Moo"), IMAGE]}
    document = {"type": "document", "title": "Cows", "context": "Of 1990", "source": source}
    found = {"type": "search_result", "title": "Sheep", "source": "farm/7", "content": [text("Baa")]}
    [turn] = read(MESSAGES, [message("user", [text("Read"), document, found, text("Why?")])])
    assert turn["content"].split("\n\n") == [
        "Read",
        "Cows",
        "Of 1990",
        "Moo",
        "Sheep",
        "farm/7",
        "Baa",
        "Why?",
    ]
    assert turn["images"] == [PNG]


@pytest.mark.parametrize(
    "content",
    [21, {"degrees": 21}, ["sun"], [{"id": 1}], [{"type": "tool_reference", "tool_name": "weather"}]],
    ids=json.dumps,
)
def test_a_result_without_readable_blocks_is_read_as_json(content):
    [result] = read(MESSAGES, [message("user", [{"type": "tool_result", "content": content}])])
    assert json.loads(result["content"]) == content


@pytest.mark.parametrize("content", [None, "", []])
def test_an_empty_result_stays_empty(content):
    assert read(MESSAGES, [message("user", [{"type": "tool_result", "content": content}])]) == [
        message("tool", "")
    ]


def test_an_mcp_result_has_its_call():
    blocks = [BLOCK_CALL | {"type": "mcp_tool_use"}, {"type": "mcp_tool_result", "tool_use_id": "c"}]
    turn, result = read(MESSAGES, [message("assistant", blocks)])
    assert (turn["tool_calls"][0]["id"], result["tool_name"]) == ("c", "weather")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_conversation_goes_on_after_ollama_compacted_it(protocol):
    def compaction(summary):
        state = {"type": "ollama_compaction", "version": 1, "summary": summary, "retained": [ONE]}
        return {"type": "compaction", "encrypted_content": json.dumps(state)}

    summary, *rest = read(RESPONSES, [compaction("Old"), compaction("Cows"), *HELLO], protocol)
    assert (summary["content"].split("\n\n")[1:], rest) == (["Cows"], [ONE, *HELLO])


def test_half_a_surrogate_pair_in_arguments_is_replaced():
    call = {"function": {"name": "f", "arguments": json.dumps({"cut": "🐎\ud83d"})}}
    [turn] = read(CHAT, [message("assistant", None, tool_calls=[call])])
    assert turn["tool_calls"][0]["function"]["arguments"] == {"cut": "🐎\ufffd"}


def test_the_tools_of_a_namespace_without_a_name_are_offered():
    [tool] = sent(RESPONSES, "Ollama", tools=[{"type": "namespace", "tools": [{"name": "f"}]}])["tools"]
    assert tool["function"]["name"] == "f"


def test_a_decisions_prompt_is_counted_in_any_case():
    assert parsed("/v1/systemone", written='{"model":"m","State":"a","QUESTIONS":"b"}').prompt == b'"a""b"'


LONG = "x" * 10_000


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [message(LONG, [text("a")] * 100)]}),
        (RESPONSES, {"tools": [{"type": "namespace", "name": LONG, "tools": [{"name": "f"}] * 100}]}),
    ],
)
def test_a_long_name_that_would_be_repeated_is_refused(path, fields):
    with pytest.raises(GatewayError, match="longer than 128"):
        outbound(path, "Ollama", **fields)


def test_many_results_do_not_multiply_a_tools_name():
    turns = [ITEM_CALL | {"name": LONG}, *[{"type": "function_call_output", "call_id": "c"}] * 100]
    assert outbound(RESPONSES, "Ollama", input=turns).body.count(LONG.encode()) == 2
