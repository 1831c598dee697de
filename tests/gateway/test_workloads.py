"""ServiceAccount tokens from a real API server, at a real gateway."""

import base64
import json
import sys
import time
from types import SimpleNamespace

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.access.workloads import WorkloadTokens
from corral_gateway.errors import GatewayError
from corral_pool.sealing import Seal, new_seal_key
from corral_pool.snapshot import Endpoint, Grant, Limits, Server, Snapshot, Workloads
from tests.gateway.pools import HELLO
from tests.lab.corral import Gateway, Sidecar
from tests.lab.fake_ollama import FakeOllama
from tests.lab.processes import answers, wait_for

AUDIENCE = "corral.dev/llm"
CHAT = {"model": "m", "messages": HELLO}


@pytest.fixture(scope="module")
def cluster(apiserver):
    for namespace in ("apps", "strangers"):
        apiserver.kubectl("create", "namespace", f"tokens-{namespace}")
    for namespace, name in [("apps", "web"), ("apps", "batch"), ("strangers", "web")]:
        apiserver.kubectl("create", "serviceaccount", "-n", f"tokens-{namespace}", name)

    def token(name="web", namespace="apps", audience=AUDIENCE):
        flags = ["-n", f"tokens-{namespace}", "--audience", audience]
        return apiserver.kubectl("create", "token", name, *flags).strip()

    workloads = Workloads(
        audience=AUDIENCE,
        issuer=json.loads(apiserver.kubectl("get", "--raw", "/.well-known/openid-configuration"))["issuer"],
        jwks=apiserver.kubectl("get", "--raw", "/openid/v1/jwks"),
        namespaces=("tokens-apps",),
    )
    good, own_key = token(), apiserver.signing_key.read_bytes()
    claims = jwt.decode(good, options={"verify_signature": False})

    def signed(key=own_key, algorithm="ES256", **changes):
        """For what the API server will not issue, such as a life under ten minutes."""
        changed = {name: value for name, value in (claims | changes).items() if value is not None}
        return jwt.encode(changed, key, algorithm, {"kid": jwt.get_unverified_header(good)["kid"]})

    return SimpleNamespace(token=token, good=good, claims=claims, signed=signed, workloads=workloads)


@pytest.fixture(scope="module")
def pool(cluster, tmp_path_factory):
    home, seal_key = tmp_path_factory.mktemp("workloads"), new_seal_key()
    (home / "seal-key").write_bytes(seal_key)
    with (
        FakeOllama(loaded=["m:latest"]) as server,
        Gateway(home, "--seal-key-file", "seal-key") as gateway,
        httpx.Client(base_url=gateway.url, trust_env=False, timeout=60) as http,
    ):
        endpoints = (Endpoint(name="a", servers=(Server(name="s", url=server.url),), forward_client=True),)

        def push(workloads, *grants):
            snapshot = Snapshot(
                revision=time.time_ns() // 1000, endpoints=endpoints, workloads=workloads, grants=grants
            )
            sealed = Seal(seal_key).seal_snapshot(snapshot)
            http.put(f"{gateway.admin_url}/config", content=sealed).raise_for_status()

        def call(token, path="/api/chat", body=CHAT, **headers):
            return http.request(
                "POST" if body else "GET", path, json=body, headers={"x-api-key": token, **headers}
            )

        push(cluster.workloads)
        wait_for(lambda: answers(f"{gateway.admin_url}/readyz"), "readiness")
        yield SimpleNamespace(gateway=gateway, server=server, http=http, push=push, call=call, home=home)
        assert "Traceback" not in gateway.log()
        assert cluster.good not in gateway.log() + gateway.metrics()


def test_an_app_behind_a_sidecar_is_its_serviceaccount(cluster, pool):
    (pool.home / "token").write_text(cluster.token("batch"))
    with Sidecar(pool.home, pool.gateway.url, "--token-file", "token") as side:
        assert pool.http.post(f"{side.url}/api/chat", json=CHAT).is_success
        assert pool.gateway.metric("corral_requests_total", key="tokens-apps/batch") == 1
        chat = pool.http.post(f"{side.url}/v1/chat", json={"model": "m", "input": "Hello"}).json()[
            "session_id"
        ]
        assert pool.http.post(f"{side.url}/api/pull", json={"model": "new"}).status_code == 403
    assert pool.call(cluster.token("batch"), f"/v1/sessions/{chat}", None).status_code == 200
    assert pool.call(cluster.good, f"/v1/sessions/{chat}", None).status_code == 404
    assert pool.call(cluster.good, f"{pool.gateway.admin_url}/status", None).status_code == 403


def test_a_secret_for_a_namespace_gives_its_serviceaccounts_one_quota(cluster, pool):
    web, batch = cluster.good, cluster.token("batch")
    shared = Grant(name="apps", service_account="tokens-apps/*", limits=Limits(tokens_per_minute=1))
    try:
        pool.push(cluster.workloads, shared)
        assert [pool.call(token).status_code for token in (web, batch)] == [200, 429]
        assert pool.gateway.metric("corral_requests_total", key="apps") == 0
        pool.push(cluster.workloads, Grant(name="bad", service_account="tokens-apps/web", broken=True))
        assert [pool.call(token).status_code for token in (web, batch)] == [401, 200]
    finally:
        pool.push(cluster.workloads)


def test_no_token_for_a_corral_goes_upstream(cluster, pool):
    assert pool.http.post(
        "/api/chat", json=CHAT, headers={"Authorization": f"Bearer {cluster.good}"}
    ).is_success
    assert cluster.good not in str(pool.server.seen[-1].headers)
    for token, passes in [
        (cluster.good, False),
        (cluster.token(audience="corral.dev/other"), False),
        (cluster.token(audience="the-remote"), True),
    ]:
        assert pool.call(cluster.good, Authorization=f"Bearer {token}").is_success
        assert (token in str(pool.server.seen[-1].headers)) == passes


def test_other_tokens_get_401(cluster, pool):
    assert pool.call(cluster.signed()).is_success
    for token, why in [
        (cluster.token(audience="corral.dev/other"), "audience"),
        (cluster.token(namespace="strangers"), "tokens-strangers"),
        (cluster.signed(exp=int(time.time()) - 1), "expired"),
        (cluster.signed(nbf=int(time.time()) + 900), "not valid yet"),
        (cluster.signed(exp=None), "invalid"),
        (cluster.signed(iss="https://another.example"), "invalid"),
        (cluster.signed(sub="admin"), "invalid"),
        (cluster.signed(None, "none"), "invalid"),
        (cluster.signed(b"s" * 32, "HS256"), "invalid"),
        (cluster.signed(ec.generate_private_key(ec.SECP256R1())), "invalid"),
        (cluster.signed(padding="x" * 9000), "invalid"),
    ]:
        reply = pool.call(token)
        assert reply.status_code == 401
        assert why in reply.json()["error"]


def test_a_remembered_token_falls_with_its_namespace_or_key(cluster, pool):
    changes = [{"namespaces": ()}, {"jwks": "{"}]
    for workloads in [None, *(cluster.workloads.model_copy(update=change) for change in changes)]:
        assert pool.call(cluster.good).is_success
        pool.push(workloads)
        assert pool.call(cluster.good).status_code == 401
        pool.push(cluster.workloads)


def test_a_remembered_token_expires(cluster):
    tokens, expiry = WorkloadTokens(cluster.workloads), cluster.claims["exp"]
    assert tokens.identify(cluster.good.encode(), expiry - 1).name == "tokens-apps/web"
    with pytest.raises(GatewayError, match="expired"):
        tokens.identify(cluster.good.encode(), expiry)


def test_an_expired_token_is_let_go_though_its_pod_never_calls_again(cluster):
    tokens, now = WorkloadTokens(cluster.workloads), time.time()
    gone = cluster.signed(exp=now + 5).encode()
    references = sys.getrefcount(gone)
    assert tokens.identify(gone, now)
    assert sys.getrefcount(gone) > references
    assert tokens.identify(cluster.good.encode(), now + 5)
    assert sys.getrefcount(gone) == references


@pytest.mark.parametrize(("algorithm", "admitted"), [("RS256", True), ("HS256", False)])
def test_only_public_keys_count(cluster, algorithm, admitted):
    key = rsa.generate_private_key(65537, 2048) if admitted else b"s" * 32
    jwk = jwt.get_algorithm_by_name(algorithm).to_jwk(key.public_key() if admitted else key, as_dict=True)
    jwks = json.dumps(
        {"keys": [jwk | {"alg": algorithm, "kid": jwt.get_unverified_header(cluster.good)["kid"]}]}
    )
    tokens = WorkloadTokens(cluster.workloads.model_copy(update={"jwks": jwks}))
    assert bool(tokens.identify(cluster.signed(key, algorithm).encode(), time.time())) == admitted


_VALUES = st.recursive(st.none() | st.integers() | st.text(), st.lists, max_leaves=3)


@given(
    st.dictionaries(st.sampled_from(["alg", "kid", "crit", "b64", "typ"]), _VALUES, min_size=1), st.binary()
)
def test_junk_is_nobody(cluster, changes, junk):
    tokens = WorkloadTokens(cluster.workloads)
    header = base64.urlsafe_b64encode(json.dumps(jwt.get_unverified_header(cluster.good) | changes).encode())
    rest = cluster.good.encode().partition(b".")[2]
    for token in (junk, junk + b"." + rest, header.rstrip(b"=") + b"." + rest):
        assert tokens.identify(token, time.time()) is None
