"""What the simulated servers are given to do: generated cases, traces, and the baselines' choices."""

import itertools
import json
import random
import statistics
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.fleet import generator, traces
from benchmarks.fleet.corral import Corral, ToldCorral
from benchmarks.fleet.policies import BASELINES, STRONGEST, LongestPrefix
from benchmarks.fleet.prompts import shared
from benchmarks.fleet.server import Machine, Request
from benchmarks.fleet.workloads import FIRST_PRIVATE, PREAMBLE, TITLED, Step, conversation
from benchmarks.fleet.world import Pool, World
from tests.lab.tools import ROOT


def light(seed):
    """The seed's pool and first kind of work, with few requests."""
    case = generator.draw(seed)
    return replace(case, phases=(replace(case.phases[0], load=0.02),))


def test_a_seed_gives_one_case_and_one_result():
    assert generator.draw(1) == generator.draw(1) != generator.draw(2)
    assert light(1).run(Corral).result(0) == light(1).run(Corral).result(0)


def test_the_cases_cover_the_stated_ranges():
    cases = [generator.draw(seed) for seed in range(200)]
    machines = [machine for case in cases for machine in case.pool.machines]
    assert {len(case.pool.machines) for case in cases} == set(range(2, 13))
    assert {machine.parallel for machine in machines} == {1, 2, 3, 4}
    assert {machine.most_models for machine in machines} == {1, 2, 3}
    assert {machine.profile for machine in machines} == {"0.24", "0.30", "new"}
    assert len({kind for case in cases for phase in case.phases for kind in phase.mix}) == 8
    assert all(len(case.phases) > 1 for case in cases)


@pytest.mark.parametrize("seed", range(3))
def test_every_policy_meets_the_same_requests_and_answers_them(seed):
    def answered(policy):
        world = light(seed).run(policy)
        world.clock.run(world.clock.now + 600)
        assert world.users.turns
        assert not world.users.waiting
        return sorted((t.request.model, t.request.prompt, t.request.output) for t in world.users.turns)

    first, *others = map(answered, [Corral, ToldCorral, *BASELINES.values()])
    assert all(requests == first for requests in others)


@pytest.mark.slow
def test_a_case_is_lightened_until_a_baseline_sustains_it():
    def worst_phase(case):
        return min(max(case.phase_means(case.run(policy), skip=0.5)) for policy in STRONGEST.values())

    heavy = next(seed for seed in range(50) if worst_phase(generator.draw(seed)) > generator.LONGEST_MEAN)
    assert worst_phase(generator.sustained(heavy)[0]) <= generator.LONGEST_MEAN


def test_turns_extend_each_other_and_only_preambles_are_shared():
    numbers, rng = itertools.count(FIRST_PRIVATE), random.Random(0)
    first, second, *_ = conversation(TITLED, "m", numbers, rng, spread=0.5)
    assert shared(first.request.prompt, second.request.prompt) == first.request.tokens
    assert [shared(task.request.prompt, first.request.prompt) for task in first.aside] == [0, 0]
    assert not second.aside
    [one], [other] = (conversation(PREAMBLE, "m", numbers, rng) for _ in range(2))
    assert shared(one.request.prompt, other.request.prompt) == PREAMBLE.preamble_tokens


def test_the_prefix_baseline_returns_to_each_chats_server():
    world = World(Pool((Machine(parallel=1),) * 4, {"m": 1.0}), LongestPrefix, 0)
    firsts, seconds = ([Request("m", ((chat, size),), 10) for chat in range(4)] for size in (1000, 1100))
    world.play(
        [(0, [Step(0, a), Step(9 - n, b)]) for n, (a, b) in enumerate(zip(firsts, seconds, strict=True))], 60
    )
    assert [request.cached for request in seconds] == [1010] * 4


def test_the_prefix_baseline_spreads_a_preamble_that_one_server_cannot_keep_up_with():
    world = World(Pool((Machine(parallel=1),) * 4, {"m": 1.0}), LongestPrefix, 0)
    world.play([(0, [Step(0, Request("m", ((0, 4000), (n, 10)), 10))]) for n in range(1, 5)], 60)
    assert [server.loads for server in world.servers] == [1] * 4


def test_a_request_that_still_waits_counts_with_its_wait_so_far():
    world = World(Pool((Machine(),), {"m": 100.0}), LongestPrefix, 0)
    world.play([(5, [Step(0, Request("m", ((1, 10),), 1))])], 30)
    assert world.users.first_token_times() == [25]


def test_mooncake_prompts_share_their_equal_blocks(tmp_path):
    rows = [(0, 1100, [0, 1, 2]), (1500, 1600, [0, 1, 3, 4]), (1500, 600, [0, 5])]
    lines = ({"timestamp": t, "input_length": n, "output_length": 7, "hash_ids": ids} for t, n, ids in rows)
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    trace = traces.mooncake(path)
    assert [(moment, r.tokens, r.chat) for moment, r in trace] == [
        (0, 1100, 1),
        (1.5, 1600, 1),
        (1.5, 600, 5),
    ]
    assert [shared(trace[0][1].prompt, request.prompt) for _, request in trace[1:]] == [1024, 512]


def test_azure_times_start_at_zero_and_its_prompts_share_nothing(tmp_path):
    rows = "2023-11-16 18:17:03.5000000,40,10\n2023-11-16 18:17:05.0000000,30,8\n"
    (path := tmp_path / "trace").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    (_, one), (_, other) = trace = traces.azure(path)
    assert [(moment, r.tokens, r.output) for moment, r in trace] == [(0, 40, 10), (1.5, 30, 8)]
    assert not shared(one.prompt, other.prompt)


def test_servegen_requests_follow_the_rates(tmp_path):
    (path := tmp_path / "trace").write_text("model,client,second,rate\nearly,0,0,3\nlate,0,600,1\n")
    trace = traces.servegen(path)
    models = [request.model for _, request in trace]
    assert models == sorted(models)
    assert statistics.fmean(model == "early" for model in models) == pytest.approx(0.75, abs=0.02)
    assert (
        shared(trace[0][1].prompt, trace[1][1].prompt) > shared(trace[0][1].prompt, trace[-1][1].prompt) == 0
    )


def test_a_replay_gets_the_fewest_servers_that_keep_up():
    # Each request takes a slot for 3 s, and three come each second: nine slots without any slowdown.
    trace = [(number / 3, Request("m", ((number, 2000),), 100)) for number in range(600)]
    assert traces.Replay(trace, "0.24").pool_size() == 6


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("--only fleat", "'fleat'"),
        ("--only traces", "need --traces"),
        ("--only traces --traces README.md", "README.md is missing, or is not one of"),
        ("--only generated --limit 1", "--limit needs"),
        ("--only generated --servers 4", "--servers needs"),
        ("--seeds 9-1", "--seeds"),
    ],
)
def test_bad_options_name_their_fault(arguments, error):
    command = [sys.executable, "-m", "benchmarks.fleet", *arguments.split()]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 2
    assert error in run.stderr.splitlines()[-1]
