"""The budgets, teams, people and expiry of key Secrets, and the flags that write them."""

import time
from datetime import UTC, datetime, timedelta, timezone

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from corral_gateway.cli import app
from corral_gateway.http.authenticator import _PASSED_ON
from corral_gateway.http.forwarding import _HOP_BY_HOP, _SETTLED
from corral_operator.last_good import with_access_of
from corral_pool.compiler import compile_pool
from corral_pool.manifests import load_pool
from corral_pool.snapshot import Snapshot, Team, TokenBudget, hash_key
from tests.pool.builders import problems, secret
from tests.pool.test_compiler_keys import create

JULY = int(datetime(2030, 7, 1, tzinfo=UTC).timestamp())


def labelled(name="s", created=None, **entries):
    return secret(name, "api-key", created, **entries)


def pool(*secrets):
    return compile_pool(secrets).snapshot


@pytest.mark.parametrize("kind", [[], ["--service-account", "apps/*"]])
def test_every_flag_arrives_in_a_key_and_in_a_grant(kind):
    flags = "--tokens-per-day 1 --tokens-per-month 2 --expires 2030-06-30 --team ML"
    people = "--user-header X-OpenWebUI-User-Email --user-tokens-per-day 3 --user-tokens-per-month 4"
    result, made = create("web", *kind, *flags.split(), *people.split())
    [caller] = made.grants if kind else made.keys
    assert (caller.team, caller.expires, caller.user_header) == ("ML", JULY, "x-openwebui-user-email")
    assert caller.budget == TokenBudget(per_day=1, per_month=2)
    assert caller.user_budget == TokenBudget(per_day=3, per_month=4)
    assert "at 2030-07-01T00:00:00Z" in result.stderr
    assert made.teams == ()


def test_the_flag_takes_a_duration_and_says_when_a_time_is_past():
    before = int(time.time())
    [key] = create("a", "--expires", "90d")[1].keys
    assert before <= key.expires - 90 * 86_400 <= time.time()
    result, made = create("a", "--expires", "2020-01-01")
    assert made.keys and "has already expired" in result.stderr


def test_a_teams_secret_is_printed_with_no_key():
    result = CliRunner().invoke(app, ["key", "team", "ml", "-n", "llm", "--tokens-per-month", "9"])
    [printed] = yaml.safe_load_all(result.stdout)
    team = Team(name="ml", secret="ml-budget", budget=TokenBudget(per_month=9))
    assert pool(printed) == Snapshot(teams=(team,), keys_required=True)
    assert (printed["metadata"]["namespace"], result.stderr) == ("llm", "")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        *((f"create a --expires={bad}", "--expires: must be") for bad in ("", "0d", "3w", "999999999d")),
        ("create a --user-tokens-per-day 5", "--user-tokens-per-day: needs --user-header"),
        ("team ml", "a team's Secret needs --tokens-per-day"),
        ("team ML --tokens-per-day 1", "--name: "),
        ("team a/b --name a --tokens-per-day 1", "TEAM: "),
    ],
)
def test_a_bad_flag_is_named_and_nothing_is_printed(args, said):
    result = CliRunner().invoke(app, ["key", *args.split()])
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(said)


@pytest.mark.parametrize(
    "text",
    ["2030-06-30", "2030-07-01T00:00:00Z", "2030-07-01 02:00:00+02:00", "2030-06-30t23:59:59.5z"],
)
def test_an_unquoted_expiry_in_a_file(text, tmp_path):
    head = "apiVersion: v1\nkind: Secret\nmetadata: {name: a, labels: {corral.dev/secret: api-key}}\n"
    (tmp_path / "keys.yaml").write_text(f"{head}stringData:\n  key: k\n  expires: {text}\n")
    assert [key.expires for key in load_pool([tmp_path]).snapshot.keys] == [JULY]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(86_400, 2 * 10**11), st.integers(-1439, 1439))
def test_a_time_means_the_same_in_every_zone(seconds, minutes):
    text = datetime.fromtimestamp(seconds, timezone(timedelta(minutes=minutes))).isoformat()
    assert pool(labelled(key="k", expires=text)).keys[0].expires == seconds


BAD = {
    "expires": [
        *("", "90d", "2030-02-30", "01/07/2030", "20300701", "2030-07-01T00:00:00"),
        *("2030-07-01T00:00:00+24:00", "9999-12-31", "0001-01-01T00:00:00+01:00"),
    ],
    "team": ["", "two words", "a" * 64, "\u00e9"],
    "tokensPerDay": ["0", "1M"],
    "tokensPerMonth": ["1,000"],
    "userTokensPerDay": ["5"],  # with no userHeader
    "userTokensPerMonth": ["5"],
    "userHeader": [
        *("", "X-User: ann", "x" * 65, "X-Api-Key", "Cookie", "X-OpenWebUI-User-Jwt", "Via", "X-Request-Id"),
        *(name.decode().title() for name in _PASSED_ON | _HOP_BY_HOP | _SETTLED),
    ],
}


@pytest.mark.parametrize("entry", BAD)
def test_a_bad_entry_is_named_and_admits_nobody(entry):
    for value in BAD[entry]:
        bad = labelled(key="k", **{entry: value})
        assert [problem.field for problem in problems(bad)] == [f"data.{entry}"], value
        assert pool(bad) == Snapshot(keys_required=True)


@pytest.mark.parametrize(
    ("entries", "said", "shuts_team_out"),
    [
        ({"team": "ml", "tokensPerDay": "many"}, "whole number", True),
        ({"team": "ml", "tokensPerDya": "5"}, "did you mean tokensPerDay", True),
        ({"Team": "ml", "tokensPerDay": "5"}, "did you mean team", True),
        ({"team": "ml", "tokensPerDay": "5", "maxConcurrent": "2"}, "is not for a team's Secret", True),
        ({"team": "ml", "tokensPerMinute": "5"}, "add tokensPerDay or tokensPerMonth", True),
        ({"team": "ml"}, "data.key: is missing", False),
        ({"team": "ml", "models": "chat"}, "data.key: is missing", False),
        ({"team": "ml", "tokensPerDay": "5", "kye": "k"}, "did you mean key", False),
        ({"team": "ml", "tokensPerDay": "5", "OPENAI_API_KEY": "k"}, "data.key: is missing", False),
        ({"team": "ml", "tokensPerDay": "5", "service_account": "a/b"}, "did you mean serviceAccount", False),
        ({"team": "ml", "tokensPerDay": "many", "key": "k"}, "whole number", False),
    ],
)
def test_a_broken_secret_shuts_its_team_out_only_if_it_was_to_limit_it(entries, said, shuts_team_out):
    bad = labelled(**entries)
    assert said in " ".join(f"{problem.field}: {problem.message}" for problem in problems(bad))
    assert pool(bad).teams == ((Team(name="ml", secret="s", broken=True),) if shuts_team_out else ())


@pytest.mark.parametrize(("older", "newer"), [("5", "9"), ("5", "many"), ("many", "9")])
def test_of_two_secrets_for_a_team_the_older_counts(older, newer):
    old = labelled("z", "2026-01-01T00:00:00Z", team="ml", tokensPerDay=older)
    new = labelled("a", "2026-02-01T00:00:00Z", team="ml", tokensPerDay=newer)
    assert pool(new, old).teams == pool(old).teams
    assert problems(new, old)[0].reason == ("InvalidKey" if newer == "many" else "DuplicateKey")


def test_with_no_ledger_each_budget_is_a_problem_and_stays_in_the_snapshot():
    secrets = [
        labelled("free", key="a", team="ml", expires="2030-06-30", userHeader="X-User"),
        labelled("grant", serviceAccount="apps/*", userHeader="X-User", userTokensPerMonth="5"),
        labelled("key", key="b", tokensPerDay="5"),
        labelled("team", team="ml", tokensPerMonth="5"),
    ]
    compiled = compile_pool(secrets, has_ledger=False)
    assert compiled.snapshot == pool(*secrets)
    assert [(v.name, p.reason, p.field) for v in compiled.verdicts for p in v.problems] == [
        ("grant", "NoLedger", "data.userTokensPerMonth"),
        ("key", "NoLedger", "data.tokensPerDay"),
        ("team", "NoLedger", "data.tokensPerMonth"),
    ]


def test_a_snapshot_that_cannot_be_stored_still_changes_budgets_and_expiry():
    wanted = pool(labelled("k", key="k", expires="2030-06-30"), labelled(team="ml", tokensPerDay="5"))
    assert with_access_of(wanted, pool(labelled("k", key="k"))) == wanted


def test_secrets_with_no_new_entry_are_stored_as_an_older_release_stored_them():
    made = pool(labelled("a", key="k", tokensPerMinute="5"), labelled("b", serviceAccount="apps/*"))
    assert made.model_dump_json(exclude_defaults=True) == (
        f'{{"keys":[{{"name":"a","sha256":"{hash_key(b"k")}","limits":{{"tokens_per_minute":5}}}}],'
        '"keys_required":true,"grants":[{"name":"b","service_account":"apps/*"}]}'
    )
