"""The details and problems that the puller adds to a snapshot."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from corral_pool import model_notes
from corral_pool.details import MODEL_BYTES, POOL_BYTES, describe, size, within_budget
from corral_pool.model_notes import ModelNotes, ServerState, without_notes
from corral_pool.pulls import explained
from corral_pool.snapshot import DeclaredModel, Endpoint, Snapshot

NAME = "m:latest"
ENDPOINT = Endpoint(name="e", models=[DeclaredModel(name="M:latest")])
POOL = Snapshot(endpoints=[ENDPOINT])
MISSPELT = explained("pull model manifest: file does not exist")


def described(name=NAME, digest="a", **show):
    fields = {field: Raw(json.dumps(value).encode()) for field, value in show.items()}
    return describe(name, {"name": name, "digest": digest}, fields)


def fields(details):
    return set(json.loads(details.show))


def test_a_large_answer_loses_what_clients_need_least():
    show = {"tensors": [], "license": "", "modelfile": "", "template": "", "capabilities": ["tools"]}
    large = "x" * MODEL_BYTES
    assert fields(described(**show | {"tensors": [large]})) == show.keys() - {"tensors"}
    assert fields(described(**show | {"license": large})) == {"template", "capabilities"}
    assert fields(described(**show | {"template": large})) == {"capabilities"}
    assert described(**show | {"capabilities": [large]}) is None


@pytest.mark.parametrize(
    "show",
    [
        {"model_info": b"[]"},
        {"capabilities": b'"tools"'},
        {"template": b'"\xff"'},
        {"template": b'"\\ud800"'},
        {"details": b"[" * 100 + b"]" * 100},
        {"details": b"[" * 20_000 + b"]" * 20_000},
    ],
    ids=range(6),
)
def test_an_answer_that_ollama_would_not_send_is_not_kept(show):
    assert describe(NAME, {"name": NAME}, {field: Raw(value) for field, value in show.items()}) is None


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.sampled_from([0, 9_000, 21_000])] * 3), min_size=10, max_size=70))
def test_the_budget_holds_and_a_restart_changes_nothing(sizes):
    models = tuple(
        described(f"m{number}", license="l" * a, template="t" * b, parameters="p" * c)
        for number, (a, b, c) in enumerate(sizes)
    )
    kept = within_budget(models)
    assert kept and sum(map(size, kept)) <= POOL_BYTES
    assert (kept == models) == (sum(map(size, models)) <= POOL_BYTES)
    assert len(kept) == len(models) or all(fields(details) == {"parameters"} for details in kept)
    stored = {details.name: details for details in kept}
    assert within_budget(tuple(stored.get(details.name, details) for details in models)) == kept


def holding(*digests):
    return ServerState("-".join(digests), {NAME: frozenset(digests)}, answers=True)


def test_details_are_read_again_only_when_no_server_holds_their_content():
    notes = ModelNotes()

    def readable(*servers):
        return [holder.server for holder in notes.to_read([(ENDPOINT, servers)]).get(NAME, ())]

    assert readable(ServerState("new"), holding("a")) == ["a"]
    notes.keep(described(digest="a"))
    assert not readable(holding("b"), holding("a"))
    assert not readable(holding("0", "a"))
    assert not readable(holding("b"), ServerState("new"))
    assert readable(holding("b"), ServerState("empty", {}, answers=True)) == ["b"]


def test_details_last_for_as_long_as_the_model_is_declared():
    notes = ModelNotes(POOL.model_copy(update={"model_details": (described(),)}))
    notes.observe([(ENDPOINT, [])], 0)
    assert notes.added_to(POOL).model_details == (described(),)
    assert without_notes(notes.added_to(POOL)) == POOL
    assert notes.added_to(Snapshot()) == Snapshot()
    notes.observe([], 0)
    assert notes.added_to(POOL) == POOL


def failing(message):
    return ServerState("failing", {}, answers=True, problems={NAME: message})


def problem_after(notes, now, *servers):
    notes.observe([(ENDPOINT, servers)], now)
    return notes.added_to(POOL).endpoints[0].models[0].problem


def test_a_problem_is_steady_until_every_server_has_the_model_or_is_getting_it():
    notes = ModelNotes()
    assert problem_after(notes, 0, holding("a"), failing("port 1 refused")) == "port 1 refused"
    notes = ModelNotes(notes.added_to(POOL))
    assert problem_after(notes, 1, holding("a"), ServerState("new")) == "port 1 refused"
    assert problem_after(notes, 2, failing("disk full"), failing("port 2 refused")) == "port 1 refused"
    assert problem_after(notes, 10**6, failing("disk full")) == "disk full"
    downloading = ServerState("busy", {}, downloading=frozenset([NAME]))
    assert problem_after(notes, 10**6, holding("a"), downloading) == ""


@pytest.mark.parametrize(
    ("message", "minutes"), [("timeout", [10, 20, 40, 80, 160, 240, 240]), (MISSPELT, [1440, 1440])]
)
def test_with_no_server_a_problem_is_held_for_a_while(message, minutes):
    notes, now = ModelNotes(), 0
    for hold in minutes:
        problem_after(notes, now, failing(message))
        assert problem_after(notes, now) == problem_after(notes, now + hold * 60 - 1) == message
        now += hold * 60
        assert problem_after(notes, now) == ""
    problem_after(notes, now, holding("a"))
    problem_after(notes, now, failing("timeout"))
    problem_after(notes, now)
    assert problem_after(notes, now + model_notes.FIRST_HOLD) == ""


def test_a_changed_declaration_has_no_problem():
    notes = ModelNotes()
    problem_after(notes, 0, failing(MISSPELT))
    changed = Snapshot(endpoints=[Endpoint(name="e", models=[DeclaredModel(name="M:latest", insecure=True)])])
    assert notes.added_to(changed) == changed
