"""A gateway's sealed calls to the gateway that keeps its ledger."""

import asyncio
import hashlib
import ssl
import time
from contextlib import aclosing, asynccontextmanager

import httpx
import pytest

from corral_gateway import limits
from corral_gateway.access.budgets import Spender
from corral_gateway.config.settings import CannotStart, Settings
from corral_gateway.upstream.connection import Origin
from corral_gateway.usage import messages
from corral_gateway.usage.messages import Call, Head
from corral_gateway.usage.records import Batch, Query
from corral_gateway.usage.remote_ledger import RemoteLedger
from corral_pool.sealing import CHALLENGE_HEADER, Seal, new_seal_key
from corral_pool.snapshot import Endpoint, Key, Server, Snapshot, TokenBudget
from tests.gateway.pools import HELLO
from tests.lab.certificates import Authority
from tests.lab.corral import Gateway
from tests.lab.processes import free_port, wait_for
from tests.sessions.storage import refused, sql
from tests.usage.ledgers import ALWAYS, DAY, HOUR, PERIODS, row, totals_of

SEAL = Seal(SEAL_KEY := new_seal_key())
OTHER_SEAL = Seal(new_seal_key())


def under_operator(folder, *args, **options):
    folder.mkdir(exist_ok=True)
    (folder / "seal-key").write_bytes(SEAL_KEY)
    return Gateway(folder, "--seal-key-file", "seal-key", *args, **options)


@pytest.fixture(scope="module")
def keeper(tmp_path_factory):
    """It has had no snapshot, so it admits no client."""
    with under_operator(tmp_path_factory.mktemp("keeper"), "--no-sessions") as gateway:
        yield gateway
        assert "Traceback" not in gateway.log()


def remote(url, seal=SEAL, **options):
    return aclosing(RemoteLedger(Origin(url, ssl.create_default_context), lambda: seal, **options))


def post(gateway, body, challenge):
    headers = {CHALLENGE_HEADER: challenge} if challenge else {}
    return httpx.post(gateway.url + messages.PATH, content=body, headers=headers, trust_env=False, timeout=60)


async def requests_of(gateway, key):
    async with remote(gateway.url) as ledger:
        return sum(each["requests"] for each in await ledger.query(Query(0, HOUR + 1, key=key)))


async def test_small_and_large_calls_arrive_whole_and_are_not_recorded(keeper):
    people = sorted(f"\0\n\ud800😀 {n}" for n in range(1200))
    async with remote(keeper.url) as ledger:
        await ledger.exchange(Batch("a", 1, [row(3, user=person) for person in people[1:]]))
        whole = await ledger.exchange(Batch("a", 2, [row(3, user=people[0])], PERIODS))
        assert (whole.is_whole, totals_of(whole)[DAY, Spender("key", "app")]) == (True, 3600)
        assert all(totals_of(whole)[DAY, Spender("user", "app", person)] == 3 for person in people[::100])
        later = await ledger.exchange(Batch("b", 0, [], PERIODS, whole.cursor))
        assert (later.totals, later.cursor, later.is_whole, later.readers) == ([], whole.cursor, False, 2)
        rows = await ledger.query(Query(HOUR, HOUR + 1, ("user",), "app"))
        assert [(each["user"], each["prompt_tokens"]) for each in rows] == [(each, 3) for each in people]
        assert (await ledger.last_uses())["app"] == HOUR + 1.5
    assert messages.PATH not in keeper.log()
    assert '"(other)"' not in keeper.log() + keeper.metrics()


async def test_a_call_counts_only_with_the_seal_and_only_once(keeper):
    call = Call(time.time(), Batch("sealed", 1, [row(key="sealed")]))
    challenge, forged = SEAL.new_challenge(), OTHER_SEAL.new_challenge()
    body = messages.seal_call(SEAL, challenge, call)
    for wrong in [
        (body, ""),
        (body, "not base64"),
        (body, SEAL.new_challenge()),
        (body[:-1], challenge),
        (messages.seal_call(OTHER_SEAL, forged, call), forged),
        (messages.seal_call(OTHER_SEAL, challenge, call), challenge),
        (messages.seal_reply(SEAL, challenge, Head(), []), challenge),
        (bytes(limits.LEDGER_CALL_BYTES + 1), forged),
    ]:
        assert post(keeper, *wrong).status_code == 403
    assert post(keeper, bytes(limits.LEDGER_CALL_BYTES + 1), challenge).status_code == 413
    for sealed, error in [
        (messages.seal_call(SEAL, challenge, Call(time.time() - 3601, call.batch)), "over an hour old"),
        (SEAL.seal_ledger_call(b'{"batch": 1}', challenge), "upgrade the gateway"),
    ]:
        head, _ = messages.open_reply(SEAL, challenge, post(keeper, sealed, challenge).content, list)
        assert (head.status, error in head.error) == (503, True)
    assert await requests_of(keeper, "sealed") == 0
    assert [post(keeper, body, challenge).status_code for _ in range(2)] == [200, 200]
    assert await requests_of(keeper, "sealed") == 1


@asynccontextmanager
async def answering(reply):
    """A server that answers each request with `reply(challenge)`, or hangs up for None."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        while head := await reader.read(2**16):
            if (answer := reply(head.partition(b"Challenge: ")[2].partition(b"\r")[0].decode())) is None:
                break
            writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", port := free_port()):
        yield f"http://127.0.0.1:{port}", connections


def http(status, body=b""):
    return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%s" % (status, len(body), body)


def sealed(challenge, head=None, items=()):
    return http(200, messages.seal_reply(SEAL, challenge, head or Head(), items))


@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        (lambda _: http(401), 503, "keeps no ledger: it is of an older release"),
        (lambda _: http(404), 503, "keeps no ledger"),
        (lambda _: http(502), 503, "status 502"),
        (lambda _: None, 503, "ended the call with no answer"),
        (lambda _: b"not HTTP", 503, "ended the call with no answer"),
        (lambda _: sealed(SEAL.new_challenge()), 503, "not sealed for this call"),
        (lambda challenge: sealed(challenge, items=[1]), 503, "cannot read"),
        (lambda challenge: sealed(challenge, Head(400, "too many rows")), 400, "too many rows"),
    ],
)
async def test_a_bad_reply_is_an_error_that_names_its_cause(reply, status, cause):
    async with answering(reply) as (url, _), remote(url) as ledger:
        with refused(status, cause):
            await ledger.query(ALWAYS)


async def test_a_wrong_seal_and_a_silent_or_missing_gateway_are_named(keeper):
    async with answering(lambda _: b"") as (silent, _):
        for opened, cause in [
            (remote(keeper.url, OTHER_SEAL), "same --seal-key-file"),
            (remote(silent, timeout=0.05), "no answer in 0.05 s"),
            (remote(f"http://127.0.0.1:{free_port()}"), "cannot be reached: connection refused"),
        ]:
            async with opened as ledger:
                with refused(503, cause):
                    await ledger.last_uses()


async def test_the_connection_is_kept_and_one_that_closes_costs_no_call(monkeypatch):
    monkeypatch.setattr("corral_gateway.upstream.connection._IDLE_SECONDS", 600)
    answers = iter([sealed, sealed, lambda _: None, sealed])
    async with answering(lambda each: next(answers)(each)) as (url, connections), remote(url) as ledger:
        assert [(await ledger.last_uses(), len(connections)) for _ in range(3)] == [({}, 1), ({}, 1), ({}, 2)]


def test_a_replica_keeps_its_budget_over_tls_through_a_new_seal_and_a_restart(tmp_path, fake):
    authority = Authority()
    authority.write(tmp_path / "tls.crt", tmp_path / "tls.key", "corral.llm.svc")
    (tmp_path / "ca.crt").write_text(authority.pem)
    key = Key(name="app", sha256=hashlib.sha256(b"secret").hexdigest(), budget=TokenBudget(per_month=10**6))
    pool = Endpoint(name="one", servers=(Server(name="one", url=fake().url),), parallel=1)
    snapshot = Snapshot(revision=1, endpoints=(pool,), keys=(key,), keys_required=True)
    tls = ["--tls-cert", tmp_path / "tls.crt", "--tls-key", tmp_path / "tls.key"]
    keeper = under_operator(tmp_path / "keeper", "--no-sessions", *tls)
    flags = ["--sessions-url", f"https://127.0.0.1:{keeper.port}", "--forward-ca", tmp_path / "ca.crt"]
    proxy = dict.fromkeys(["HTTPS_PROXY", "https_proxy"], f"http://127.0.0.1:{free_port()}")
    replica = under_operator(tmp_path / "replica", *flags, "--forward-tls-name", "corral.llm.svc", env=proxy)
    headers = {"Authorization": "Bearer secret"}

    def chat():
        body = {"model": "m", "messages": HELLO}
        wait_for(lambda: client.post("/api/chat", json=body).is_success, "an answer")

    def is_reached():
        return client.get("/v1/usage").is_success

    with (
        keeper,
        replica,
        httpx.Client(base_url=replica.url, headers=headers, trust_env=False, timeout=60) as client,
    ):
        client.put(f"{replica.admin_url}/config", content=SEAL.seal_snapshot(snapshot)).raise_for_status()
        chat()
        wait_for(is_reached, "the keeper")
        (replica.cwd / "seal-key").write_bytes(new_key := new_seal_key())
        replica.wait_for(lambda: "same --seal-key-file" in replica.log(), "the refusal")
        chat()
        (keeper.cwd / "seal-key").write_bytes(new_key)
        wait_for(is_reached, "the new seal")
        keeper.stop(120)
        assert (keeper.returncode, "unfinished" in keeper.log()) == (0, False)
        chat()
        keeper.start()
        replica.stop(120)
        assert replica.returncode == 0
        keeper.stop(120)
    assert sql(str(keeper.cwd / "data/corral/sessions.db"), "SELECT sum(requests) FROM corral_usage") == [
        (3,)
    ]
    assert not [*replica.cwd.glob("data/corral/*")]


@pytest.mark.parametrize(
    "url", ["keeper:2330", "http://keeper:99999", "http://keeper:port", "http://keeper/a"]
)
def test_a_bad_address_stops_the_start(url, tmp_path):
    with pytest.raises(CannotStart, match="--usage-url takes a gateway's address"):
        Settings(seal_key_file=tmp_path, usage_url=url)
