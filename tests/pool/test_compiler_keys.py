"""The limits, rotation and ServiceAccounts of key Secrets, and `corral key create`."""

import pytest
import yaml
from typer.testing import CliRunner

from corral_gateway.cli import app
from corral_pool.compiler import compile_pool
from corral_pool.snapshot import Grant, Key, Limits, hash_key
from tests.pool.builders import problems, secret


def create(*args, **options):
    result = CliRunner().invoke(app, ["key", "create", *args], **options)
    return result, compile_pool(yaml.safe_load_all(result.stdout)).snapshot


def test_every_flag_arrives_in_the_snapshot():
    flags = "--admin --models a,b* --priority -2 --previous-key - --max-concurrent 3"
    rates = "--requests-per-minute 4 --tokens-per-minute 5"
    result, pool = create("team", *flags.split(), *rates.split(), input="old\n")
    assert pool.keys == (
        Key(
            name="team",
            sha256=hash_key(result.stderr.split()[-1].encode()),
            previous_sha256=hash_key(b"old"),
            admin=True,
            models=("a", "b*"),
            priority=-2,
            limits=Limits(max_concurrent=3, requests_per_minute=4, tokens_per_minute=5),
        ),
    )
    result, pool = create("apps", "--service-account", "apps/*")
    assert (result.stderr, pool.keys, pool.grants) == (
        "",
        (),
        (Grant(name="apps", service_account="apps/*"),),
    )


@pytest.mark.parametrize(
    ("args", "fault"),
    [
        ("A_b", "NAME"),
        ("a --max-concurrent 0", "--max-concurrent"),
        ("a --admin --service-account a/b", "--admin"),
    ],
)
def test_a_bad_flag_prints_no_secret(args, fault):
    result, _ = create(*args.split())
    assert (result.exit_code, result.stdout, result.stderr.partition(":")[0]) == (1, "", fault)


@pytest.mark.parametrize("value", ["", "0", "-1", "1.5", "1k", "1_0", "\u0663", "9" * 5000])
@pytest.mark.parametrize("entry", ["maxConcurrent", "requestsPerMinute", "tokensPerMinute"])
def test_a_bad_limit_admits_nobody(entry, value):
    bad = secret("k", "api-key", key="k", **{entry: value})
    assert [problem.field for problem in problems(bad)] == [f"data.{entry}"]
    assert compile_pool([bad]).snapshot.keys == ()


def test_a_previous_key_cannot_be_another_callers():
    both = secret("a", "api-key", key="k"), secret("b", "api-key", key="new", previousKey="k\n")
    assert [(p.reason, p.field) for p in problems(*both)] == [("DuplicateKey", "data.previousKey")]
    assert [key.name for key in compile_pool(both).snapshot.keys] == ["a"]


@pytest.mark.parametrize(
    ("entries", "shut_out"),
    [
        ({"serviceAccount": "apps/web", "priority": "high"}, "apps/web"),
        ({"serviceAccount": "apps/web", "admin": "true"}, "apps/web"),
        ({"serviceAccount": "apps/web", "key": "k"}, "apps/web"),
        ({"service_account": "apps/web"}, "apps/web"),
        ({"serviceAccount": "system:serviceaccount:apps:web"}, "apps/web"),
        ({"serviceAccount": "apps/web-*"}, "apps/*"),
    ],
)
def test_a_broken_secret_shuts_its_serviceaccount_out(entries, shut_out):
    bad = secret("k", "api-key", **entries)
    pool = compile_pool([bad]).snapshot
    assert problems(bad)
    assert (pool.keys, pool.grants) == ((), (Grant(name="k", service_account=shut_out, broken=True),))


def test_kubectl_takes_one_new_key_or_several(apiserver, namespace):
    for names in ("a", "bc"):
        printed = "".join(create(name)[0].stdout for name in names)
        apiserver.kubectl("apply", "-n", namespace, "-f", "-", input=printed)
    stored = [apiserver.get(namespace, "secret", name) for name in "abc"]
    assert [key.name for key in compile_pool(stored).snapshot.keys] == ["a", "b", "c"]
