"""The routes and the commands, on one real gateway."""

import csv
import json
from datetime import datetime, timedelta

import pytest
from typer.testing import CliRunner

from corral_gateway.cli import app
from corral_pool.snapshot import hash_key
from tests.gateway.pools import bearer, endpoint, key_of
from tests.lab.processes import free_port, wait_for
from tests.usage.seeded import CROWD, FORMULA, KEYS, MARKUP, ZONE, seeded_pool

IN_MARCH = ["--since", "2025-03-01", "--until", "2025-03-31"]


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with seeded_pool(tmp_path_factory.mktemp("usage")) as pool:
        yield pool


def admin(pool, path, name="boss"):
    return pool.http.get(f"{pool.admin_url}/{path}", headers=bearer(name) if name else {})


def person(name):
    return bearer("webui") | {"X-User": name}


def corral(pool, *args, columns=200, name="boss"):
    env = {"CORRAL_ADMIN_URL": pool.admin_url, "CORRAL_ADMIN_KEY": key_of(name), "COLUMNS": str(columns)}
    return CliRunner().invoke(app, args, env=env, catch_exceptions=False)


def sums(requests, prompt, completion):
    return {"requests": requests, "prompt_tokens": prompt, "completion_tokens": completion}


def test_it_sums_a_range_by_the_fields_and_names_the_unused_models(pool):
    assert admin(pool, "usage?from=2025-03-01&to=2025-03-02&by=day,team&by=model").json() == {
        "from": datetime(2025, 3, 1, tzinfo=ZONE).isoformat(),
        "to": datetime(2025, 3, 3, tzinfo=ZONE).isoformat(),
        "timezone": str(ZONE),
        "by": ["day", "team", "model"],
        "rows": [
            {"day": "2025-03-01", "team": "lab", "model": "m:latest", **sums(2, 300, 30)},
            {"day": "2025-03-02", "team": "lab", "model": "m:latest", **sums(1, 300, 30)},
        ],
        "unused_models": ["big:latest", "idle:latest"],
    }
    assert admin(pool, "usage?from=2025-03-01&to=2025-03-02&by=").json()["rows"] == [sums(3, 600, 60)]
    assert admin(pool, "usage?to=2024-01-01").json()["rows"] == []


def test_a_reply_of_several_pieces_is_whole(pool):
    query, names = "usage?from=2025-05-01&to=2025-05-01&by=user", sorted(use.user for use, _ in CROWD)
    assert [row["user"] for row in admin(pool, query).json()["rows"]] == names
    assert [row["user"] for row in csv.DictReader(admin(pool, f"{query}&format=csv").iter_lines())] == names


@pytest.mark.parametrize("path", ["usage", "keys"])
def test_only_an_admin_reads_the_pool(pool, path):
    assert [admin(pool, path, name).status_code for name in (None, "wrong", "app")] == [401, 401, 403]


def test_each_caller_sees_only_its_own_usage_even_past_its_budget(pool):
    def own(headers):
        def read():  # a ledger that is slow counts as away
            reply = pool.http.get("/v1/usage", headers=headers)
            return reply.status_code != 503 and reply.raise_for_status().json()

        return wait_for(read, "the ledger")

    answers = [pool.chat("chat", headers=person("eve"), stream=False).json() for _ in range(2)]
    assert pool.chat(headers=person("eve")).status_code == 429
    prompt, completion = (sum(each[name] for each in answers) for name in ("prompt_eval_count", "eval_count"))
    tomorrow = (datetime.now(ZONE) + timedelta(days=1)).replace(hour=0, minute=0, second=0, microsecond=0)

    wait_for(lambda: own(person("eve"))["today"]["requests"] >= 2, "her usage")
    eve = own(person("eve"))
    assert (eve["key"], eve["team"], eve["user"]) == ("webui", "lab", "eve")
    assert eve["today"] == eve["this_month"] == sums(2, prompt, completion)
    team, hers = eve["budgets"]
    assert (team["scope"], team["period"], team["left"]) == ("team", "month", 5_000_000 - team["used"])
    assert hers == {
        "scope": "user",
        "period": "day",
        "tokens": 20,
        "used": prompt + completion,
        "left": 0,
        "resets_at": tomorrow.isoformat(),
    }
    for headers, user in [(person("bob"), "bob"), (bearer("webui"), ""), (bearer("boss"), None)]:
        other = own({"X-User": "eve"} | headers if user is None else headers)
        assert (other["user"], other["this_month"]) == (user, sums(0, 0, 0))
    assert pool.http.get("/v1/usage").status_code == 401
    assert admin(pool, "usage?by=model").json()["unused_models"] == ["big:latest", "idle:latest"]


def test_the_command_prints_a_table_in_which_names_stay_text(pool):
    shown = corral(pool, "usage", "--by", "user", "--by", "model", *IN_MARCH).stdout
    lines = [line.split() for line in shown.splitlines()]
    assert lines[0][:6] == ["From", "2025-03-01", "00:00", "to", "2025-04-01", "00:00,"]
    assert lines[3] == ["-", "big:latest", "1", "1,234,567,890", "123,456,789", "1,358,024,679"]
    assert lines[7:] == [
        ["Total", "4", "1,234,568,490", "123,456,849", "1,358,025,339"],
        [],
        ["Unused", "models"],
        ["idle:latest"],
    ]
    assert r"[/red]\x1b[2J\u202e" in shown

    said = corral(pool, "usage", "--by", "user", "--json", *IN_MARCH).stdout
    assert MARKUP in [row["user"] for row in json.loads(said)["rows"]]
    table = corral(pool, "usage", "--by", "user", "--csv", *IN_MARCH).stdout
    assert {"user": f"'{FORMULA}", **sums("1", "300", "30")} in csv.DictReader(table.splitlines())
    assert not set("\x1b\u202e") & set(shown + said + table)


@pytest.mark.parametrize("columns", [24, 50, 80])
def test_a_narrow_terminal_cuts_no_number(pool, columns):
    shown = corral(pool, "usage", "--by", "user,key", *IN_MARCH, columns=columns).stdout
    for number in ("1,234,567,890", "123,456,789", "1,358,024,679"):
        (line,) = [line for line in shown.splitlines() if number in line.split()]
        assert len(line) <= columns


@pytest.mark.parametrize(
    ("args", "error"),
    [
        (["--by", "person"], "'by' takes any of key, team, user, model, endpoint, day, not 'person'"),
        (["--since", "monday"], "an age such as 7d"),
        (["--json", "--csv"], "exclude each other"),
        (["--admin-key", key_of("app")], "needs an admin key"),
        (["--admin-key", key_of("old")], "expired"),
    ],
)
def test_the_command_says_what_is_wrong(pool, args, error):
    result = corral(pool, "usage", *args)
    assert (result.exit_code, result.stdout) == (1, "")
    assert error in result.stderr


def test_the_key_list_has_limits_use_and_expiry_and_no_key(pool):
    assert pool.chat(headers=bearer("app")).status_code == 200
    wait_for(lambda: admin(pool, "keys").json()["keys"][0]["last_used_at"], "its use to be stored")
    said = corral(pool, "key", "list", "--json").stdout
    keys = {each["name"]: each for each in json.loads(said)["keys"]}
    assert [*keys] == ["app", "boss", "old", "webui"]
    assert keys["app"]["last_used_at"].startswith(datetime.now(ZONE).date().isoformat())
    assert (keys["app"]["is_expired"], keys["old"]["is_expired"]) == (False, True)

    result = corral(pool, "key", "list")
    shown = " ".join(result.stdout.split())
    for words in [
        "app lab models m 14 of 1,000,000 a day",
        "maxConcurrent 4",
        "boss (admin) - - - never never",
        "old - - - 2025-03-04 09:00 2020-01-0",
        "expired",
        "userHeader x-user 20 a day per user",
        "of 5,000,000 a month",
    ]:
        assert words in shown
    assert result.stderr == ""
    for name in keys:
        assert key_of(name) not in said + shown and hash_key(key_of(name).encode()) not in said + shown


@pytest.mark.parametrize(("status", "cause"), [(404, "keeps no usage"), (503, "unavailable")])
def test_with_no_ledger_or_one_that_is_away_each_says_so_and_keys_are_listed(fake, serve, status, cause):
    away = ["--no-sessions", "--database", f"postgresql://127.0.0.1:{free_port()}/none"]
    pool = serve(endpoint("a", fake()), *KEYS, args=away if status == 503 else [])
    wait_for(lambda: cause in admin(pool, "usage").text, "the ledger's first answer")
    for reply in (admin(pool, "usage"), pool.http.get("/v1/usage", headers=bearer("app"))):
        assert reply.status_code == status
        assert cause in reply.text
    assert cause in corral(pool, "usage").stderr

    result = corral(pool, "key", "list")
    assert result.exit_code == 0
    assert "app lab models m 1,000,000 a day unknown" in " ".join(result.stdout.split())
    assert cause in result.stderr
