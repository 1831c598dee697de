"""The pool benchmark's order, users and tables, and its count of a real server's loads."""

from contextlib import ExitStack
from itertools import pairwise, takewhile

from hypothesis import given
from hypothesis import strategies as st

from benchmarks.pool.contestants import BEST, CONTESTANTS
from benchmarks.pool.order import REQUIRED_SHIFTS, rounds
from benchmarks.pool.pool import Pool
from benchmarks.pool.results import Run, Step, tables
from benchmarks.pool.workloads import MODELS, WORKLOADS, Workload, task_prompts

NAMES = list(WORKLOADS)


def shared_words(*prompts):
    columns = zip(*map(str.split, prompts), strict=True)
    return len(list(takewhile(lambda words: len(set(words)) == 1, columns)))


@given(st.lists(st.sampled_from(NAMES), min_size=1, unique=True), st.integers(1, 6), st.integers())
def test_each_round_has_each_workload_once_and_the_seed_fixes_the_order(names, count, seed):
    orders = rounds(names, count, seed)
    assert [sorted(order) for order in orders] == [sorted(names)] * count
    assert orders == rounds(names, count, seed)


@given(st.integers())
def test_two_rounds_have_both_required_shifts_and_repeat_none(seed):
    shifts = [shift for order in rounds(NAMES, 2, seed) for shift in pairwise(order)]
    assert set(REQUIRED_SHIFTS) <= set(shifts)
    assert len(set(shifts)) == len(shifts)


def test_seeds_give_different_orders():
    assert len({tuple(rounds(NAMES, 2, seed)) for seed in range(20)}) > 10


def test_a_seed_fixes_the_users_and_another_shares_no_prompt_or_session():
    for workload in WORKLOADS.values():
        first, second = workload.users("1", 6), workload.users("2", 6)
        assert first == workload.users("1", 6)
        assert all(len(user.turns) == 6 for user in first)
        assert len({user.id for user in first + second}) == 2 * len(first)
        assert all(shared_words(a.system, b.system) < 8 for a in first for b in second)


def test_a_preamble_is_shared_and_what_follows_it_is_private():
    prompts = [user.system for user in WORKLOADS["preamble"].users("1", 2)]
    assert 400 <= shared_words(*prompts) < 408
    assert [len(prompt.split()) for prompt in set(prompts)] == [560, 560]


def test_the_fixed_placement_gives_each_model_one_server():
    users = WORKLOADS["mixed"].users("1", 3)
    url = CONTESTANTS[BEST].url
    placed = {(user.model, url("ab", n, turn)) for n, user in enumerate(users) for turn in range(3)}
    assert placed == set(zip(MODELS, "ab", strict=True))


def test_a_title_and_tags_are_asked_for_only_after_the_first_reply():
    assert [len(task_prompts(turn, "Why?", "So.")) for turn in range(3)] == [3, 1, 1]


def test_only_the_tagged_contestant_changes_its_clients():
    changed = {name: each.headers("7") for name, each in CONTESTANTS.items() if each.headers("7")}
    assert changed == {"herd-tagged": {"X-Herd-Tags": "session:7"}}


def test_tables_give_ratios_by_workload_by_shift_and_over_all():
    def step(workload, after, fixed, corral, loads):
        runs = {BEST: Run([4], [fixed], 0, 1, [1, 1]), "corral": Run([6], [corral], 0, loads, [2, 0])}
        return Step(workload, after, runs)

    steps = [
        step("mixed", "chats", 1, 3, 5),
        step("chats", "mixed", 2, 1, 0),
        step("mixed", "titles", 1, 1, 2),
    ]
    assert [[row[:1] + row[2:7] for row in table if row[1] == "corral"] for table in tables(steps)] == [
        [
            ["chats", "1.00", "0.50", "3.50", "1.00", "0"],
            ["mixed", "2.00", "2.00", "4.00", "3.00, 1.00", "5, 2"],
        ],
        [
            ["chats after mixed", "1.00", "0.50", "3.50", "1.00", "0"],
            ["mixed after chats", "3.00", "3.00", "4.50", "3.00", "5"],
            ["mixed after titles", "1.00", "1.00", "3.50", "1.00", "2"],
        ],
        [["all", "1.67", "1.25", "3.83", "3.00, 1.00, 1.00", "5, 0, 2"]],
    ]


def test_loads_are_counted_from_the_logs_of_real_servers(tmp_path):
    with ExitStack() as stack:
        pool = Pool(stack, tmp_path, CONTESTANTS[BEST])
        two_models = Workload(MODELS, private_words=8).users("1", 1)
        one_model = Workload(MODELS[:1] * 2, private_words=8).users("2", 1)
        assert [pool.run(users).loads for users in (two_models, one_model, one_model)] == [2, 1, 0]
