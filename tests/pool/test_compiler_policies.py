"""Protocols, upstream access, a route's policies and a key's models, from manifest to snapshot."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from corral_pool.compiler import compile_pool
from corral_pool.probe import tls_context
from corral_pool.resources.duration import Duration, DurationOrForever
from corral_pool.snapshot import Endpoint, Snapshot
from tests.lab.certificates import Authority
from tests.pool.builders import endpoint, problems, route, secret

PEM, OTHER_PEM = Authority().pem, Authority().pem
PRIVATE = endpoint(url="https://gpu", tls={"caSecretRef": {"name": "ca"}}, auth={"forwardClient": True})


def snapshot(*manifests):
    assert problems(*manifests) == []
    compiled = compile_pool(manifests).snapshot
    assert Snapshot.model_validate_json(compiled.model_dump_json()).digest() == compiled.digest()
    return compiled


@pytest.mark.parametrize(
    ("protocol", "url", "called"),
    [
        ("OpenAI", "http://a/v1", "http://a"),
        ("OpenAI", "http://a:1/llm/v1/", "http://a:1/llm"),
        ("OpenAI", "http://a/apiv1", "http://a/apiv1"),
        ("OpenAI", "http://v1", "http://v1"),
        ("Ollama", "http://a/v1", "http://a/v1"),
    ],
)
def test_only_an_openai_servers_v1_is_dropped(protocol, url, called):
    [compiled] = snapshot(endpoint(url=url, protocol=protocol, routesOnly=True)).endpoints
    assert (compiled.protocol, compiled.servers[0].url, compiled.routes_only) == (protocol, called, True)


@pytest.mark.parametrize(
    ("auth", "expected"),
    [
        ({"forwardClient": True}, (None, True)),
        ({"secretRef": {"name": "up"}}, ("t", False)),
        ({"secretRef": {"name": "up"}, "forwardClient": True}, ("t", True)),
    ],
)
def test_a_token_and_forwarding_are_independent(auth, expected):
    [compiled] = snapshot(endpoint(url="http://a", auth=auth), secret("up", "upstream", token="t")).endpoints
    assert (compiled.token, compiled.forward_client) == expected


@pytest.mark.parametrize("entry", ["no-colon", "me:two\nlines", "me:" + "long" * 1600])
def test_a_bad_entry_for_basic_is_named_and_not_quoted(entry):
    basic = endpoint(url="http://a", auth={"secretRef": {"name": "up"}, "scheme": "Basic"})
    [problem] = problems(basic, secret("up", "upstream", token=entry))
    assert (problem.reason, problem.field) == ("InvalidSecret", "spec.auth.secretRef.key")
    assert entry[:6] not in problem.message


def test_only_the_same_wildcard_is_a_conflict():
    older = route("a", aliases=["claude-*", "*"])
    newer = route("b", aliases=["library/Claude-*", "claude-haiku-*", "claude-3"])
    [problem] = problems(older, newer)
    assert (problem.reason, problem.field) == ("NameConflict", "spec.aliases[0]")
    assert [found.names for found in compile_pool([older, newer]).snapshot.routes] == [
        ("a:latest", "claude-*", "*"),
        ("b:latest", "claude-haiku-*", "claude-3:latest"),
    ]


def test_only_the_certificates_of_a_bundle_reach_the_gateways():
    key = "-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n"
    bundle = f"\ufeff# Főtanúsítvány\n{PEM}{key}{OTHER_PEM}"
    ca = secret("ca", "upstream", **{"ca.crt": bundle.replace("\n", "\r\n")})
    [compiled] = snapshot(PRIVATE, ca).endpoints
    assert compiled.ca == PEM + OTHER_PEM
    assert len(tls_context(compiled.ca).get_ca_certs()) == 2


@pytest.mark.parametrize(
    ("label", "text", "reason", "message"),
    [
        (None, PEM, "SecretNotFound", "with the label"),
        ("upstream", "", "InvalidSecret", "is empty"),
        ("upstream", "hunter2", "InvalidSecret", "no PEM certificate"),
        ("upstream", PEM + OTHER_PEM[:200], "InvalidSecret", "cut short"),
        ("upstream", PEM + OTHER_PEM[:100] + OTHER_PEM[-26:], "InvalidSecret", "damaged"),
        ("upstream", PEM * 200, "InvalidSecret", "64 KiB"),
    ],
    ids=["unlabelled", "empty", "text", "cut", "damaged", "large"],
)
def test_an_endpoint_without_its_ca_has_no_server_to_call(label, text, reason, message):
    pool = (PRIVATE, secret("ca", label, **{"ca.crt": text}))
    [problem] = problems(*pool)
    assert (problem.condition, problem.reason) == ("ResolvedRefs", reason)
    assert problem.field.startswith("spec.tls.caSecretRef")
    assert message in problem.message
    assert compile_pool(pool).snapshot.endpoints == (Endpoint(name="gpu"),)


@given(st.integers(0, len(PEM)), st.integers(0, 70), st.text("A=-\n é", max_size=4))
def test_a_ca_that_compiles_loads_in_a_gateway(start, length, patch):
    ca = secret("ca", "upstream", **{"ca.crt": PEM[:start] + patch + PEM[start + length :]})
    [compiled] = compile_pool([PRIVATE, ca]).snapshot.endpoints
    assert not compiled.servers or tls_context(compiled.ca).cert_store_stats()["x509"] == 1


def test_forwarding_does_not_stand_in_for_a_missing_token():
    broken = endpoint(url="http://a", auth={"secretRef": {"name": "up"}, "forwardClient": True})
    assert compile_pool([broken]).snapshot.endpoints == (Endpoint(name="gpu"),)


def labelled(name, **labels):
    return endpoint(url="http://a") | {"metadata": {"name": name, "labels": labels}}


def test_labels_change_the_digest_and_their_order_does_not():
    def digest(**labels):
        selecting = route(backends=[{"model": "m", "endpointSelector": {"matchLabels": labels}}])
        return snapshot(labelled("e", **labels)).digest(), snapshot(selecting).digest()

    assert digest(a="1", b="2") == digest(b="2", a="1")
    assert not set(digest(a="1")) & set(digest(a="2"))


def term(operator, *values):
    return {"matchExpressions": [{"key": "tier", "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        ({}, "abc"),
        ({"matchLabels": {"tier": "gpu"}}, "a"),
        ({"matchLabels": {"tier": None}}, ""),
        (term("In", "gpu", "cpu"), "ab"),
        (term("NotIn", "gpu"), "bc"),
        (term("Exists"), "ab"),
        (term("DoesNotExist"), "c"),
        (term("NotIn", "gpu") | {"matchLabels": {"zone": "z"}}, "b"),
    ],
)
def test_selectors(selector, selected):
    pool = snapshot(
        labelled("a", tier="gpu", zone="z"),
        labelled("b", tier="cpu", zone="z"),
        labelled("c"),
        route(backends=[{"model": "m", "endpointSelector": selector}]),
    )
    assert (
        "".join(each.name for each in pool.endpoints if pool.routes[0].backends[0].selects(each)) == selected
    )


def test_a_routes_fields_reach_the_snapshot_and_a_backends_options_win():
    own = {"temperature": 0, "use_mmap": False, "stop": [], "num_ctx": None}
    shared = {"temperature": 0.5, "use_mmap": True, "stop": ["x"], "num_ctx": 8192}
    backends = [{"model": "qwen", "weight": 0, "options": own}, {"model": "/m/Q.gguf", "priority": 2}]
    fields = {"keepAlive": 0, "thinkLevel": "low", "capabilities": ["tools", "tools"], "contextLength": 9}
    [compiled] = snapshot(route(backends=backends, options=shared, **fields)).routes
    assert [(b.model, b.weight, b.priority, b.options) for b in compiled.backends] == [
        ("qwen:latest", 0, 0, own | {"num_ctx": 8192}),
        ("/m/Q.gguf", 1, 2, shared),
    ]
    assert (compiled.keep_alive, compiled.think_level) == (0, "low")
    assert (compiled.capabilities, compiled.context_length) == (("tools",), 9)


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"options": {"numCtx": 1}}, "spec.options.numCtx: unknown field; did you mean num_ctx?"),
        (
            {"backends": [{"model": "m", "options": {"topk": 1}}]},
            "options.topk: unknown field; did you mean top_k?",
        ),
        ({"options": {"num_ctx": "8k"}}, "spec.options.num_ctx: must be a whole number"),
        ({"options": {"num_ctx": 0}}, "spec.options.num_ctx: must be at least 1"),
        ({"options": {"top_p": float("nan")}}, "spec.options.top_p: must be a finite number"),
        ({"options": {"stop": "x"}}, "spec.options.stop: must be a list"),
        ({"keepAlive": "1w"}, "spec.keepAlive: must be a duration"),
        ({"capabilities": ["Tools"]}, "spec.capabilities[0]: must be one word in lower case"),
        (
            {"backends": [{"model": "m", "endpointSelector": {"matchLabels": {"a b": "c"}}}]},
            "a b: a label's key",
        ),
    ],
)
def test_a_mistake_in_a_route_is_named(spec, said):
    [problem] = problems(route(**spec))
    assert said in f"{problem.field}: {problem.message}"


@given(*[st.integers(0, 999_999)] * 4)
def test_the_terms_of_a_duration_add_up(hours, minutes, seconds, millis):
    read = TypeAdapter(Duration).validate_python(f"{hours}h{minutes}m{seconds}.5s{millis}ms")
    assert read == pytest.approx(hours * 3600 + minutes * 60 + seconds + 0.5 + millis / 1000, abs=1e-5)


@pytest.mark.parametrize("forever", [-1, "-1"])
def test_for_ever_is_taken_only_where_it_is_offered(forever):
    assert TypeAdapter(DurationOrForever).validate_python(forever) == -1
    with pytest.raises(ValidationError):
        TypeAdapter(Duration).validate_python(forever)


def test_a_keys_models_are_trimmed():
    [key] = snapshot(secret("a", "api-key", key="k", models=" chat,\r\n qwen3:* ,/m/?.gguf\n")).keys
    assert key.models == ("chat", "qwen3:*", "/m/?.gguf")


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (" \n", "is empty"),
        (",", "pattern 1 is empty"),
        ("a,", "pattern 2 is empty"),
        ("a b", "pattern 1 is not"),
        ('["a"]', "pattern 1 is not"),
        ("a,!b", "pattern 2 is not"),
        ("a," * 256 + "a", "at most 256"),
    ],
)
def test_a_key_with_bad_models_admits_nobody(models, message):
    key = secret("a", "api-key", key="k", models=models)
    [problem] = problems(key)
    assert problem.field == "data.models"
    assert message in problem.message
    assert compile_pool([key]).snapshot == Snapshot(keys_required=True)
