"""A gateway that is told only the URL of a real Ollama."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gateway.pools import Pool, endpoint, lines
from tests.gateway.test_fake_contract import chat
from tests.gateway.test_learning import slots_learned
from tests.lab.ollama import Ollama


@pytest.mark.parametrize("slots", [1, 2])
def test_it_learns_how_many_requests_ollama_runs_at_once(tmp_path, slots):
    with (
        Ollama(tmp_path, {"OLLAMA_NUM_PARALLEL": str(slots)}, ["smol-q8"]) as server,
        Pool(tmp_path / "pool", [endpoint("a", server, parallel=None)]) as pool,
        ThreadPoolExecutor(4) as threads,
    ):

        def answer(number):
            body = chat(f"Count from {number}", 60, model="smol-q8", stream=True)
            return lines(pool.http.post("/api/chat", json=body))[-1]["eval_count"]

        def ask():
            assert [*threads.map(answer, range(8))] == [60] * 8

        assert slots_learned(pool, ask, slots) == (slots, "learned")
