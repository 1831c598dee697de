"""The soak benchmark: its mix of requests, its verdict, and short runs against a real gateway."""

import json
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.soak import pool
from benchmarks.soak.client import encode
from benchmarks.soak.run import Result, soak
from benchmarks.soak.workload import BLOCK, LARGEST, PER_BLOCK, Ending, requests
from tests.lab.corral import COMMANDS

NO_401 = Counter(set(Ending) - {Ending.BAD_KEY})


def test_every_block_has_the_same_endings_and_the_largest_body_for_each() -> None:
    planned = list(requests(3 * BLOCK, seed=1))
    for start in range(0, len(planned), BLOCK):
        block = planned[start : start + BLOCK]
        assert Counter(request.ending for request in block) == PER_BLOCK
        assert {request.ending for request in block if request.size == LARGEST} == set(Ending)
        assert max(request.size for request in block) == LARGEST


def test_the_seed_decides_the_requests() -> None:
    assert list(requests(50, seed=1)) == list(requests(50, seed=1)) != list(requests(50, seed=2))


def test_a_body_is_json_of_the_planned_size() -> None:
    for request in requests(BLOCK, seed=1):
        body = encode(request, "route", "key").partition(b"\r\n\r\n")[2]
        assert len(body) == request.size
        assert json.loads(body)["stream"] is request.stream


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({}, None),
        ({"last": 130.5}, "grew by 30.5 MiB"),
        ({"counted": Counter(Ending) + Counter([Ending.BAD_KEY])}, "saw 1, and the gateway counted 2"),
        (
            {"ended": NO_401, "counted": NO_401},
            "'401' never happened",
        ),
        ({"surprises": Counter(["status 500"])}, "got status 500"),
        ({"stopped": "it exited"}, "stopped after 6 requests: it exited"),
    ],
)
def test_the_verdict(changes: dict[str, object], failure: str | None) -> None:
    passing = {"ended": Counter(Ending), "counted": Counter(Ending), "first": 100.0, "last": 130.0}
    failures = Result(**passing | changes).failures()
    assert [failure in line for line in failures] == ([True] if failure else [])


async def test_clients_and_gateway_agree_on_the_endings(tmp_path: Path) -> None:
    result = await soak(COMMANDS / "corral", tmp_path, BLOCK, seed=1)
    assert result.failures() == []
    assert result.ended == result.counted == PER_BLOCK
    assert 0 < result.first == result.last <= result.peak


async def test_an_ending_that_the_gateway_does_not_give_is_noticed(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setitem(pool.RECIPES, Ending.OVER_LIMIT, pool.RECIPES[Ending.OVER_LIMIT]._replace(key="user"))
    failures = (await soak(COMMANDS / "corral", tmp_path, 100, seed=1)).failures()
    assert "'429' never happened" in failures
    assert any("status 200" in line and "in place of '429'" in line for line in failures)


async def test_a_gateway_past_the_bound_is_stopped(tmp_path: Path) -> None:
    result = await soak(COMMANDS / "corral", tmp_path, BLOCK, seed=1, bound_mib=1)
    assert result.stopped == "it grew past the bound of 1 MiB"
    assert result.sent < BLOCK
