import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_pool.compiler import compile_pool
from corral_pool.names import normal_name
from corral_pool.snapshot import Endpoint, Key, Server, hash_key
from tests.pool.builders import endpoint, endpoint_slice, pod, problems, route, secret, service

URL = "http://gpu:11434"
OLD, NEW = "2025-01-01T00:00:00Z", "2026-01-01T00:00:00Z"
BEHIND_SERVICE = endpoint(service={"name": "ollama"})
WITH_TOKEN = endpoint(url=URL, auth={"secretRef": {"name": "up"}})


def snapshot(*manifests):
    return compile_pool(manifests).snapshot


def servers(*manifests):
    return [(s.name, s.url, s.ready) for s in snapshot(*manifests).endpoints[0].servers]


@pytest.mark.parametrize(
    ("written", "name", "url"),
    [
        ("http://gpu:11434/", "gpu:11434", "http://gpu:11434"),
        ("http://gpu", "gpu:80", "http://gpu"),
        ("https://GPU/ollama/", "gpu:443", "https://GPU/ollama"),
        ("http://[fd00::1]:1", "[fd00::1]:1", "http://[fd00::1]:1"),
    ],
)
def test_a_url_is_one_server(written, name, url):
    assert servers(endpoint(url=written)) == [(name, url, True)]


@pytest.mark.parametrize(
    ("resource", "field", "message"),
    [
        (endpoint(ulr=URL), "spec.ulr", "did you mean url?"),
        (endpoint(URL=URL), "spec.URL", "did you mean url?"),
        (endpoint(service={"name": "o", "prot": 1}), "spec.service.prot", "did you mean port?"),
        (endpoint(url=URL, zzz=1), "spec.zzz", "the fields are url, service, protocol"),
        (route(backends=[{"model": "a", "modle": "b"}]), "spec.backends[0].modle", "did you mean model?"),
        (route(model=3.1), "spec.model", "in quotes"),
        (endpoint(), "spec", "exactly one of url and service"),
        (endpoint(None, url=URL), "metadata.name", "is empty"),
    ],
)
def test_a_bad_resource_names_its_field_and_stops_no_other(resource, field, message):
    [problem] = problems(resource)
    assert (problem.condition, problem.field) == ("Accepted", field)
    assert message in problem.message
    assert snapshot(resource, route("good")) == snapshot(route("good"))


@pytest.mark.parametrize("port", [80, "api"])
def test_a_service_port_leads_to_the_pods_own_port(port):
    ports = [{"name": "dns", "port": 80, "protocol": "UDP"}, {"name": "api", "port": 80}]
    found = servers(
        endpoint(service={"name": "ollama", "port": port}),
        service(ports=ports),
        endpoint_slice(pod("a", "10.0.0.1"), ports=[{"name": "dns", "port": 53}, {"name": "api", "port": 1}]),
        endpoint_slice(pod("b", "10.0.0.2"), name="2", ports=[{"name": "api", "port": 2}]),
        endpoint_slice(pod("c", "10.0.0.3"), name="3", ports=[{"name": "api", "port": 3}], of="other"),
    )
    assert found == [("a", "http://10.0.0.1:1", True), ("b", "http://10.0.0.2:2", True)]


def test_an_unnamed_port_and_an_address_without_a_pod():
    by_hand = endpoint_slice({"addresses": ["10.0.0.1"]}, ports=[{"name": "", "port": 1}])
    found = servers(BEHIND_SERVICE, service(ports=[{"port": 11434}]), by_hand)
    assert found == [("10.0.0.1:1", "http://10.0.0.1:1", True)]


@pytest.mark.parametrize(
    ("families", "url"),
    [(["IPv4", "IPv6"], "http://10.0.0.1:8080"), (["IPv6", "IPv4"], "http://[fd00::1]:8080")],
)
def test_a_dual_stack_pod_is_one_server_in_the_first_family(families, url):
    slices = (
        endpoint_slice(pod("a", "10.0.0.1")),
        endpoint_slice(pod("a", "fd00::1"), name="6", family="IPv6"),
    )
    assert servers(BEHIND_SERVICE, service(ipFamilies=families), *slices) == [("a", url, True)]


@pytest.mark.parametrize(
    ("conditions", "ready"),
    [
        ({"ready": None}, True),
        ({"ready": False}, False),
        ({"ready": True, "serving": False}, False),
        ({"ready": True, "serving": True, "terminating": True}, False),
    ],
)
def test_a_pod_stays_a_server_while_not_ready(conditions, ready):
    found = servers(BEHIND_SERVICE, service(), endpoint_slice(pod("a", "10.0.0.1", **conditions)))
    assert found == [("a", "http://10.0.0.1:8080", ready)]


def test_a_replaced_pod_has_its_new_address():
    pods = endpoint_slice(pod("a", "10.0.0.1", terminating=True), pod("a", "10.0.0.2"))
    assert servers(BEHIND_SERVICE, service(), pods) == [("a", "http://10.0.0.2:8080", True)]


def test_a_service_scaled_to_zero_is_not_broken():
    empty = endpoint_slice() | {"ports": None, "endpoints": None}
    assert problems(BEHIND_SERVICE, service(), empty) == []


@pytest.mark.parametrize(
    ("manifests", "reason", "message"),
    [
        ([BEHIND_SERVICE], "ServiceNotFound", "no Service ollama"),
        ([BEHIND_SERVICE, service(type="ExternalName")], "ExternalNameService", "set spec.url"),
        ([BEHIND_SERVICE, service(ports=[{"name": "web", "port": 80}])], "PortNotFound", "it has 80 (web)"),
        (
            [BEHIND_SERVICE, service(), endpoint_slice(pod("a", "10.0.0.1"), ports=[])],
            "PortNotFound",
            "targetPort",
        ),
        ([BEHIND_SERVICE, service(), endpoint_slice(pod("a", "x/y"))], "InvalidService", "not an IP address"),
        ([WITH_TOKEN], "SecretNotFound", "corral.dev/secret=upstream"),
        ([WITH_TOKEN, secret("up", None, token="hunter2")], "SecretNotFound", "label"),
        ([WITH_TOKEN, secret("up", "api-key", key="hunter2")], "SecretNotFound", "label"),
        ([WITH_TOKEN, secret("up", "upstream", other="hunter2")], "InvalidSecret", "is missing"),
        ([WITH_TOKEN, secret("up", "upstream", token="\n")], "InvalidSecret", "is empty"),
        ([WITH_TOKEN, secret("up", "upstream", token="hunter2\r\nX: y")], "InvalidSecret", "HTTP header"),
        ([WITH_TOKEN, secret("up", "upstream", token="hunter2é")], "InvalidSecret", "HTTP header"),
        ([WITH_TOKEN, secret("up", "upstream", token="hunter2" * 2000)], "InvalidSecret", "too long"),
    ],
)
def test_a_broken_reference_says_why_and_leaves_no_servers(manifests, reason, message):
    [problem] = problems(*manifests)
    assert (problem.condition, problem.reason) == ("ResolvedRefs", reason)
    assert message in problem.message
    assert "hunter2" not in problem.message
    assert snapshot(*manifests).endpoints == (Endpoint(name="gpu"),)


@pytest.mark.parametrize("saved", ["t0k", "t0k\n", "t0k\r\n", "\ufefft0k\r\n"])
def test_what_an_editor_adds_to_a_credential_does_not_count(saved):
    pool = snapshot(WITH_TOKEN, secret("up", "upstream", token=saved), secret("me", "api-key", key=saved))
    assert pool.endpoints == (
        Endpoint(name="gpu", servers=(Server(name="gpu:11434", url=URL),), token="t0k"),
    )
    assert pool.keys == (Key(name="me", sha256=hash_key(b"t0k")),)


def test_string_data_wins_over_data():
    key = secret("me", "api-key", key="old", admin="True\n") | {"stringData": {"key": "new"}}
    assert snapshot(key).keys == (Key(name="me", sha256=hash_key(b"new"), admin=True),)


def test_other_secrets_are_not_keys():
    compiled = compile_pool([secret("a", None, key="k"), secret("b", "upstream", key="k")])
    assert (compiled.snapshot.keys, compiled.snapshot.keys_required, compiled.verdicts) == ((), False, ())


@pytest.mark.parametrize(
    ("key", "field", "message"),
    [
        (secret("k", "api-key"), "data.key", "is missing"),
        (secret("k", "api-key", key=" \n"), "data.key", "is empty"),
        (secret("k", "api-key", key="hunter2", admin="yes"), "data.admin", '"true" or "false"'),
        (secret("k", "api-key", key="hunter2", admn="true"), "data.admn", "did you mean admin?"),
        (secret("k", "apikey", key="hunter2"), "metadata.labels", "must be api-key or upstream"),
        (secret("k", "api-key") | {"data": {"key": "hunter2"}}, "data.key", "goes under stringData"),
        (secret("k", "api-key") | {"stringData": {"key": 1234}}, "stringData.key", "in quotes"),
    ],
)
def test_a_broken_key_admits_nobody_and_keeps_the_gateway_closed(key, field, message):
    [problem] = problems(key)
    assert problem.field == field
    assert message in problem.message
    assert "hunter2" not in problem.message
    assert (snapshot(key).keys, snapshot(key).keys_required) == ((), True)


def test_of_two_secrets_with_one_key_the_older_counts():
    keys = secret("a", "api-key", NEW, key="k", admin="true"), secret("b", "api-key", OLD, key="k\n")
    assert snapshot(*keys).keys == (Key(name="b", sha256=hash_key(b"k")),)
    assert [(p.reason, "Secret b" in p.message) for p in problems(*keys)] == [("DuplicateKey", True)]


def test_route_names_are_listed_as_ollama_would():
    [chat] = snapshot(route(aliases=["CHAT:latest", "library/Talk", "me/x:1"])).routes
    assert chat.names == ("chat:latest", "Talk:latest", "me/x:1")
    assert chat.backends[0].model == "smol:latest"


@pytest.mark.parametrize(
    ("a_created", "b_created", "winner"),
    [
        (NEW, OLD, "b"),
        (OLD, OLD, "a"),
        (None, None, "a"),
        (None, NEW, "b"),
        (NEW, "2026-01-01T01:00:00+02:00", "b"),
    ],
)
def test_the_older_route_gets_a_contested_name(a_created, b_created, winner):
    routes = route("a", a_created, model="chat"), route("b", b_created, model="library/CHAT:latest")
    assert [kept.name for kept in snapshot(*routes).routes] == [winner]
    [problem] = problems(*routes)
    assert problem.reason == "NameConflict"
    assert problem.message.endswith(f"taken by ModelRoute {winner}")


def test_a_route_that_loses_an_alias_keeps_its_other_names():
    routes = route("a", OLD), route("b", NEW, aliases=["a", "c"])
    assert snapshot(*routes).routes[1].names == ("b:latest", "c:latest")
    assert [problem.field for problem in problems(*routes)] == ["spec.aliases[0]"]


NAMES = st.sampled_from(["a", "b", "c", "up"])
TIMES = st.sampled_from([None, OLD, NEW])
MODELS = st.sampled_from(["a", "A:latest", "library/b", "c:1", "bad name"])
PODS = st.builds(pod, NAMES, st.sampled_from(["10.0.0.1", "10.0.0.2"]), ready=st.booleans())
MANIFESTS = st.lists(
    st.one_of(
        st.builds(route, NAMES, TIMES, aliases=st.lists(MODELS, max_size=2)),
        st.builds(
            secret,
            NAMES,
            st.sampled_from(["api-key", "upstream", None]),
            TIMES,
            key=NAMES,
            admin=st.just("true"),
        ),
        st.builds(endpoint_slice, PODS, PODS, name=NAMES),
        st.sampled_from([BEHIND_SERVICE, WITH_TOKEN, service(), secret("up", "upstream", token="t")]),
    ),
    max_size=12,
)


@given(MANIFESTS, st.data())
def test_order_does_not_matter_and_input_is_left_alone(manifests, data):
    before = copy.deepcopy(manifests)
    assert compile_pool(data.draw(st.permutations(manifests))) == compile_pool(manifests)
    assert manifests == before


@given(MANIFESTS)
def test_every_name_and_key_has_one_owner(manifests):
    pool = snapshot(*manifests)
    names = [normal_name(name) for served in pool.routes for name in served.names]
    assert len(names) == len(set(names))
    assert len(pool.keys) == len({key.sha256 for key in pool.keys})


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(NAMES | st.none() | st.integers(), inner, max_size=2)
    ),
    max_leaves=4,
)


def places(value):
    if isinstance(value, dict | list):
        for step in value if isinstance(value, dict) else range(len(value)):
            yield value, step
            yield from places(value[step])


@settings(max_examples=600)
@given(st.data())
def test_junk_in_any_field_stops_no_other_resource(data):
    manifests = [
        endpoint(
            service={"name": "ollama", "port": 11434}, auth={"secretRef": {"name": "up", "key": "token"}}
        ),
        endpoint("other", url=URL),
        route("chat", OLD, model="chat", aliases=["talk"]),
        secret("up", "upstream", token="t"),
        secret("me", "api-key", OLD, key="k") | {"stringData": {"admin": "true"}},
        service(ipFamilies=["IPv4"]),
        endpoint_slice(pod("a", "10.0.0.1", ready=True)),
    ]
    parent, step = data.draw(st.sampled_from([place for each in manifests for place in places(each)]))
    parent[step] = data.draw(JUNK)
    pool = snapshot(*manifests, endpoint("bystander", url=URL))
    assert snapshot(endpoint("bystander", url=URL)).endpoints[0] in pool.endpoints
