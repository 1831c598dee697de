"""Sizing the parts of a batch, cutting its request, and joining the replies."""

import json
import tracemalloc
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway import limits
from corral_gateway.errors import UpstreamError
from corral_gateway.inference.part_sizes import FEWEST_TOKENS, next_part
from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.fleet import HostConfig
from corral_gateway.scheduling.scheduler import Scheduler
from corral_gateway.scheduling.speed import PROMPT
from corral_gateway.wire import batches, ollama, openai
from corral_gateway.wire.usage import longest_input
from tests.lab.embedder import tokens_in, vector_of


def request_for(operation, texts, **style):
    return operation.read(json.dumps({"model": "m", "input": texts, "dimensions": 3}, **style).encode(), b"")


def answer(operation, texts, order=list):
    tokens, vectors = tokens_in(texts), [vector_of(text) for text in texts]
    if operation is ollama.EMBED:
        times = {"total_duration": 2_000_000_000, "load_duration": 5}
        return {"model": "m", "embeddings": vectors, "prompt_eval_count": tokens, **times}
    data = [{"object": "embedding", "embedding": vector, "index": at} for at, vector in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": None}
    return {"object": "list", "data": order(data), "model": "m", "usage": usage}


@given(
    st.sampled_from([ollama.EMBED, openai.EMBEDDINGS]),
    st.lists(st.text(), min_size=1),
    st.sets(st.integers(1, 20)),
    st.fixed_dictionaries({"indent": st.sampled_from([None, 1]), "ensure_ascii": st.booleans()}),
    st.sampled_from([list, lambda data: data[::-1]]),
)
def test_joined_parts_equal_the_reply_to_the_whole(operation, texts, cuts, style, order):
    request, replies = request_for(operation, texts, **style), []
    assert batches.is_list(operation, request)
    unparsed = batches.texts_of(request)
    for start, end in pairwise([0, *sorted(cut for cut in cuts if cut < len(texts)), len(texts)]):
        part = batches.part_of(operation, request, unparsed[start:end])
        sent = json.loads(batches.encode(part.fields))
        assert sent == {"model": "m", "input": texts[start:end], "dimensions": 3}
        body = json.dumps(answer(operation, sent["input"], order), **style).encode()
        replies.append(batches.read_part(operation, body, end - start))
    assert json.loads(batches.joined(operation, replies, 2.0)) == answer(operation, texts)


@pytest.mark.parametrize(
    ("texts", "count"),
    [
        ([[1, 2], [3]], 2),
        ([1, 2, 3], 0),
        (["a", 1], 0),
        (["a", [1]], 0),
        ([""] * (limits.BATCH_TEXTS + 1), 0),
    ],
)
def test_only_lists_of_one_kind_of_text_are_cut(texts, count):
    assert len(batches.texts_of(request_for(openai.EMBEDDINGS, texts))) == count


@pytest.mark.parametrize("text", ["", [], 1, {}, [[]]], ids=str)
def test_a_list_of_very_many_texts_takes_little_memory(text, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_TEXTS", 100)
    request = request_for(openai.EMBEDDINGS, ["a", "b", *[text] * 50_000])
    tracemalloc.start()
    try:
        assert batches.texts_of(request) == []
        assert longest_input(request.prompt) > 0
        assert tracemalloc.get_traced_memory()[1] < 4 * len(request.prompt)
    finally:
        tracemalloc.stop()


@given(
    st.lists(st.text('a,"[]\\\n'), min_size=1) | st.lists(st.lists(st.integers(0, 9)), min_size=1),
    st.sampled_from([None, 1]),
)
def test_commas_inside_texts_do_not_count_against_the_limit(texts, indent):
    with mock.patch.object(limits, "BATCH_TEXTS", 3):
        found = batches.texts_of(request_for(openai.EMBEDDINGS, texts, indent=indent))
    assert [json.loads(bytes(text)) for text in found] == (texts if len(texts) <= 3 else [])


@pytest.mark.parametrize(
    ("operation", "reply"),
    [
        (ollama.EMBED, {}),
        (ollama.EMBED, {"embeddings": None}),
        (ollama.EMBED, {"embeddings": [[1]]}),
        (ollama.EMBED, {"embeddings": [[1], [2]], "load_duration": "long"}),
        (openai.EMBEDDINGS, {"data": [{"index": 0}, {"index": 0}]}),
        (openai.EMBEDDINGS, {"data": [{"index": 1}, {"index": 2}]}),
        (openai.EMBEDDINGS, {"data": [[1], [2]]}),
    ],
)
def test_a_reply_without_a_vector_for_each_text_is_a_failure(operation, reply):
    with pytest.raises(UpstreamError):
        batches.read_part(operation, json.dumps(reply).encode(), 2)


def servers(count, per_second, parallel=1):
    scheduler, candidates = Scheduler(), []
    for number in range(count):
        host = scheduler.set_host(str(number), HostConfig(loads=False))
        candidates.append(Candidate(scheduler.server_model(host, "m", parallel)))
        candidates[-1].server_model.speed.learn(PROMPT, 1.0, per_second)
    return candidates


@given(st.integers(1, 200_000), st.integers(1, 9), st.integers(10, 100_000))
def test_parts_are_neither_tiny_nor_much_over_a_second(tokens, count, per_second):
    candidates, fewest = servers(count, per_second), max(FEWEST_TOKENS, per_second / 10)
    left = tokens
    while left:
        size, at_once = next_part(left, candidates)
        assert at_once == count
        assert min(tokens, fewest) * 0.999 <= size <= (max(per_second, fewest) + fewest) * 1.001
        left -= size


def test_one_server_with_several_slots_gets_a_batch_whole():
    assert next_part(10**6, servers(1, 1000, parallel=2)).tokens == 10**6
