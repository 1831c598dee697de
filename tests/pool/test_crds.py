"""The CRDs are current, and a real API server takes exactly what the models take."""

import ipaddress
import json
import ssl
from pathlib import Path

import httpx
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from corral_pool.compiler import compile_pool
from corral_pool.crds import crd_files, main
from corral_pool.manifests import load_pool
from corral_pool.resource_status import Condition, EndpointStatus, RouteStatus, ServerStatus
from tests.pool.builders import endpoint, endpoint_slice, pod, problems, route, secret, service

ROOT = Path(__file__).parents[2]
URL = "http://gpu:11434"

GOOD_URLS = [
    URL,
    "https://gpu.example.",
    "https://Gpu.example/a/b%20c/",
    "http://my_ollama:65535",
    "http://10.0.0.7:11434",
    "http://[::1]:11434",
    "http://[fd00::7]",
    "http://1.example",
]
BAD_URLS = [
    "",
    "gpu:11434",
    "ftp://gpu",
    "http://",
    "http://:11434",
    "http://gpu:",
    "http://gpu:0",
    "http://gpu:65536",
    "http://a..b",
    "http://gpu/a b",
    "http://gpu/%zz",
    "http://gpu\n",
    "http://gpü",
    "http://999.0.0.1",
    "http://010.0.0.1",
    "http://11434",
    "http://[:::]",
    "http://[::ffff:10.0.0.1]",
    "http://fd00::7",
    "http://gpu/" + "a" * 2048,
]
CA = {"caSecretRef": {"name": "ca"}}


def backend(**fields):
    return route(backends=[{"model": "m"} | fields])


def matching(labels):
    return backend(endpointSelector={"matchLabels": labels})


def expression(operator, key="tier", **fields):
    return backend(endpointSelector={"matchExpressions": [{"key": key, "operator": operator, **fields}]})


def labelled(labels):
    return endpoint(url=URL) | {"metadata": {"name": "gpu", "labels": labels}}


def with_token(**fields):
    return endpoint(url=URL, auth={"secretRef": {"name": "a"}} | fields)


def mcp(**fields):
    return route(agent={"mcpServers": [{"name": "docs", "url": URL} | fields]})


def scaled(models=(), **fields):
    scale = {"targetRef": {"kind": "StatefulSet", "name": "ollama"}, "max": 2} | fields
    return endpoint(service={"name": "o"}, scale=scale, models=[{"name": name} for name in models])


GOOD_LABELS = [{}, {"a.b/C_d": "E.1"}, {"a": ""}, {"a": None}, {"a" * 63: "b" * 63}]
BAD_LABELS = [{"a b": "c"}, {"": "c"}, {"A/b": "c"}, {"a" * 64: "c"}, {"a": "b c"}, {"a": True}, {"a": 1}]
VALID = [
    *(scaled(**fields) for fields in ({}, {"min": 2}, {"min": None}, {"max": 1000}, {"downAfter": "1h"})),
    scaled(["a"], min=0, targetRef={"kind": "Deployment", "name": "a.b"}),
    endpoint(url=URL, models=[{"name": "reg:5000/a/b:1", "warm": True, "insecure": True}, {"name": "b"}]),
    endpoint(url=URL, protocol="OpenAI", models=[]),
    endpoint(service={"name": "o", "namespace": "gpu-1"}),
    *(mcp(url=url) for url in GOOD_URLS),
    mcp(tools=["a.b/c-D_1"], secretRef={"name": "a"}),
    route(default=True, agent={}),
    route(agent={"systemPrompt": "é" * 32768, "maxSteps": 64.0, "mcpServers": []}),
    route(agent={"mcpServers": [{"name": f"s{number}", "url": URL} for number in range(16)]}),
    *(endpoint(url=url) for url in GOOD_URLS),
    endpoint(url=f"{URL}/v1", protocol="OpenAI", routesOnly=True, auth={"forwardClient": True}),
    endpoint(url="https://gpu", tls=CA, protocol=None, auth={}),
    *(build(labels) for labels in GOOD_LABELS for build in (labelled, matching)),
    *(backend(model=name) for name in ("/models/x.gguf", "C:\\my models\\é.gguf", "a@b", "x")),
    backend(weight=0, priority=7.0, endpointSelector={}, options={}),
    expression("In", values=["a", ""]),
    expression("Exists", values=[]),
    expression("DoesNotExist"),
    route(options={"num_ctx": 8192.0, "temperature": 0, "stop": ["a"], "use_mmap": False, "seed": None}),
    *(route(keepAlive=time) for time in (0, -1, 300, "0", "-1", "1h30m", "1.5s", "5µs", None)),
    *(route(keepAlive=time) for time in ("1d", "1.5d12h", "30m1h", "999999999d", "1s" * 40)),
    route(timeouts={"plainReply": "1d"}, queue={"overflowAfter": "0d"}),
    route(thinkLevel="ultra", capabilities=["decision", "speech", "not_yet-known2"]),
    route(thinkLevel="high", capabilities=["tools", "tools"], contextLength=1),
    *(endpoint(service={"name": "o", "port": port}) for port in (1, 65535, "http", "8a", None)),
    endpoint(url=URL, service=None, auth=None),
    endpoint(url=URL, auth={"secretRef": {"name": "a.b"}}),
    route(aliases=None),
    route(model="hf.co/Org/Model-GGUF:Q4_K_M", aliases=["a", "a", "me/b:1.5"]),
    route(aliases=[f"a{number}" for number in range(64)], backends=[{"model": "m"}] * 16),
    route("a" * 80),
    route("a" * 81, model="short"),
    endpoint(url=URL, parallel=1024, maxLoadedModels=1, priority=2, drain=True),
    endpoint(url=URL, parallel=1.0, protocol="OpenAI", maxLoadedModels=None, drain=None),
    route(timeouts={"queue": 1, "firstByte": "0.5s", "idle": "0h1ms", "plainReply": "2h"}, queue={}),
    *(route(timeouts={"unavailable": time}) for time in (0, "0", "0s", 45, "2m")),
    route(timeouts={}, queue={"maxLength": 0, "overflowAfter": 0}),
    *(endpoint(url=URL, maxContext=size) for size in (1, 65536.0, None)),
    route(truncate=True),
    route(aliases=["*", "claude-*", "qwen3:*", "hf.co/*"]),
    *(with_token(scheme=scheme) for scheme in ("Bearer", "Basic", None)),
    *(with_token(header=name) for name in ("api-key", "X_Token", "Authorization", "hostname")),
    with_token(header="Proxy-Authorization", scheme="Basic"),
]
INVALID = [
    *(scaled(min=count) for count in (0, -1, 3, "1")),
    *(scaled(max=count) for count in (None, 0, 1001, 1.5)),
    *(scaled(downAfter=time) for time in (0, "0s", "soon")),
    *(scaled(targetRef=ref) for ref in (None, {"name": "a"}, {"kind": "DaemonSet", "name": "a"})),
    scaled(targetRef={"kind": "Deployment", "name": "../a"}),
    endpoint(url=URL, scale=scaled()["spec"]["scale"]),
    endpoint(service={"name": "o"}, scale=scaled(min=0)["spec"]["scale"]),
    endpoint(url=URL, protocol="OpenAI", models=[{"name": "a"}]),
    *(endpoint(url=URL, models=models) for models in (["a"], [{}], [{"name": "a b"}], [{"name": "a"}] * 65)),
    *(endpoint(service={"name": "o", "namespace": name}) for name in ("", "a.b", "../a")),
    *(mcp(url=url) for url in [*BAD_URLS, None]),
    *(mcp(tools=tools) for tools in ([], ["*"], "a", [""])),
    *(mcp(name=name) for name in ("a_b", "", "a" * 33, None)),
    *(route(agent={"maxSteps": steps}) for steps in (0, 65, "8")),
    route(agent={"mcpServers": [{"name": "a", "url": URL}] * 2}),
    route(agent={"systemPrompt": "a" * 32769}),
    route(default="true"),
    *(endpoint(url=url) for url in BAD_URLS),
    *(endpoint(service={"name": "o", "port": port}) for port in (0, 65536, "11434", "", "HTTP", True, 1.5)),
    *(endpoint(url=URL, **field) for field in ({"protocol": "openai"}, {"routesOnly": "true"}, {"tls": CA})),
    endpoint(service={"name": "o"}, tls=CA),
    endpoint(url="https://gpu", tls={}),
    *(build(labels) for labels in BAD_LABELS for build in (labelled, matching)),
    matching({f"a{number}": "b" for number in range(33)}),
    *(backend(model=name) for name in ("", " a", "a ", "a\n", "a\tb", "a" * 601, 1)),
    *(backend(weight=weight) for weight in (-1, 0.5, "1", True, 2**31)),
    backend(priority=-1),
    backend(endpointSelector={"tier": "gpu"}),
    backend(options={"numCtx": 1}),
    expression("In"),
    expression("NotIn", values=[]),
    expression("Exists", values=["a"]),
    expression("Equals", values=["a"]),
    expression("Exists", key="a b"),
    *(route(options={"num_ctx": value}) for value in (0, 1.5, "8192", True)),
    *(route(options={"temperature": value}) for value in ("0.5", True, 1e39)),
    *(route(options={"stop": value}) for value in ("a", [1], [None])),
    route(options={"seed": 2**53}),
    *(route(keepAlive=time) for time in (-2, 10**9, 1.5, True, "", "300", "1w", "-5m", "5m\n", "5 m")),
    route(keepAlive="1s" * 41),
    route(timeouts={"idle": "0d"}),
    *(endpoint(url=URL, parallel=count) for count in (0, 1025, "2", 1.5)),
    *(endpoint(url=URL, **field) for field in ({"maxLoadedModels": 0}, {"priority": -1}, {"drain": "true"})),
    endpoint(url=URL, protocol="OpenAI", maxLoadedModels=1),
    *(route(timeouts={"idle": time}) for time in (0, -1, "0", "0s", "0.0h0m", "-1")),
    *(route(timeouts={name: 0}) for name in ("queue", "firstByte", "plainReply")),
    *(route(timeouts={"unavailable": time}) for time in (-1, "-1", "soon", True)),
    *(route(queue=queue) for queue in ({"maxLength": -1}, {"overflowAfter": -1}, {"length": 1})),
    *(endpoint(url=URL, maxContext=size) for size in (0, -1, "8192", "64k", 1.5, 2**31)),
    endpoint(url=URL, protocol="OpenAI", maxContext=8192),
    route(truncate="true"),
    route(thinkLevel="very hard"),
    route(thinkLevel=""),
    route(capabilities=["tools, vision"]),
    *(route(aliases=[alias]) for alias in ("*a", "a*b", "a**", "-*", "a *", "a?", "a*\n", "a" * 600 + "*")),
    route(model="a*"),
    *(with_token(scheme=scheme) for scheme in ("basic", "Digest", "")),
    *(with_token(header=name) for name in ("", "a b", "api-key:", "a\r\nb", "a\n", "é", "a" * 65)),
    *(with_token(header=name) for name in ("Host", "content-length", "Transfer-Encoding", "traceparent")),
    *(endpoint(url=URL, auth=auth) for auth in ({"scheme": "Basic"}, {"header": "api-key"})),
    route(contextLength=0),
    endpoint(),
    endpoint() | {"spec": None},
    endpoint(url=URL, service={"name": "o"}),
    endpoint(url=URL, ulr=URL),
    endpoint(url=URL, auth={"secret_ref": {"name": "a"}}),
    endpoint(url=URL, auth={"secretRef": {"name": "a", "key": "a/b"}}),
    endpoint(service={"name": "ollama.llm.svc"}),
    endpoint("Upper", url=URL),
    route(backends=[]),
    route(backends=None),
    route(backends=["smol"]),
    route(backends=[{"model": "m"}] * 17),
    route(aliases=[f"a{number}" for number in range(65)]),
    route(aliases="one"),
    route(aliases=[None]),
    *(route(model=name) for name in ("", "a:", "a b", "a\n", "-a", "a.b/c", "a@sha256:1", "a" * 81, 3.1)),
    route("a" * 81),
]


@pytest.fixture(scope="module")
def try_create(apiserver):
    """A dry run with kubectl's strict field check, without the cost of starting kubectl."""
    config = yaml.safe_load(apiserver.kubeconfig.read_text())
    trust = ssl.create_default_context(cafile=config["clusters"][0]["cluster"]["certificate-authority"])
    with httpx.Client(
        base_url=f"{apiserver.url}/apis/corral.dev/v1alpha1/namespaces/default",
        headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
        params={"dryRun": "All", "fieldValidation": "Strict"},
        verify=trust,
        trust_env=False,
        timeout=60,
    ) as client:
        yield lambda resource: client.post(f"/{resource['kind'].lower()}s", json=resource)


def accepted(resource):
    return all(problem.condition != "Accepted" for problem in problems(resource))


def case_name(resource):
    return json.dumps(resource["spec"])[:70]


@pytest.mark.parametrize("folder", ["crds", "charts/corral/crds"])
def test_committed_crds_are_what_the_models_generate(folder, tmp_path):
    main([str(tmp_path)])
    committed, fresh = ({f.name: f.read_text() for f in at.iterdir()} for at in (ROOT / folder, tmp_path))
    committed.pop("roles.yaml", None)  # written by hand
    assert committed == fresh, "run: python -m corral_pool.crds crds charts/corral/crds"


@pytest.mark.parametrize("name", crd_files())
def test_every_field_has_a_description(name):
    def undescribed(schema):
        for field, inner in schema.get("items", schema).get("properties", {}).items():
            if "description" not in inner:
                yield field
            yield from undescribed(inner)

    root = yaml.safe_load(crd_files()[name])["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    assert list(undescribed(root)) == ["apiVersion", "kind", "metadata"]


@pytest.mark.parametrize("resource", VALID, ids=case_name)
def test_both_accept(resource, try_create):
    reply = try_create(resource)
    assert reply.status_code == 201, reply.text
    assert accepted(resource)
    assert compile_pool([reply.json()]) == compile_pool([resource])


@pytest.mark.parametrize("resource", INVALID, ids=case_name)
def test_both_refuse(resource, try_create):
    assert try_create(resource).status_code in (400, 422)
    assert not accepted(resource)


def joined(*pieces):
    return st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join)


@settings(max_examples=500)
@given(
    joined("a", "1", ".", ":", "80", "/", "[::1]", "[", "]", "10.0.0.1", "%41", "%", "-", "@", "\n").map(
        lambda rest: endpoint(url=f"http://{rest}")
    )
    | joined("a", "B", "1", "/", ":", ".", "-", "_", " ", "é", "x" * 79).map(lambda name: route(model=name))
    | joined("a", "/", " ", "\n", "\x7f", "é", "\u00a0", "é" * 300).map(lambda name: backend(model=name))
    | joined("1", "0", ".", "-", "d", "h", "m", "s", "30m", "µ").map(lambda time: route(keepAlive=time))
    | joined("1", "0", ".", "h", "s", "0m").map(lambda time: route(timeouts={"queue": time}))
    | joined("a", "B", ".", "/", "-", "_", "x" * 62).map(lambda key: matching({key: "v"}))
)
def test_both_agree_on_generated_text(try_create, resource):
    assert try_create(resource).status_code == (201 if accepted(resource) else 422)
    for compiled in compile_pool([resource]).snapshot.endpoints:
        assert httpx.URL(compiled.servers[0].url).host


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(["", "0", "fD00", "1", "12345"]), max_size=10).map(":".join)
    | st.ip_addresses(v=6).map(str).filter(lambda address: "." not in address)
)
def test_the_ipv6_pattern_agrees_with_the_standard_library(host):
    try:
        valid = bool(ipaddress.IPv6Address(host))
    except ValueError:
        valid = False
    assert accepted(endpoint(url=f"http://[{host}]:1")) == valid


def test_defaults_are_stored(try_create):
    stored = try_create(endpoint(service={"name": "o"}, auth={"secretRef": {"name": "s"}})).json()["spec"]
    assert (stored["service"]["port"], stored["auth"]["secretRef"]["key"]) == (11434, "token")


@pytest.mark.parametrize(
    "url", ["http://me:hunter2@gpu", "http://gpu?key=hunter2", "http://gpu#hunter2", "http://me:hunter2"]
)
def test_a_refused_url_is_not_repeated(url, try_create):
    [problem] = problems(endpoint(url=url))
    refusal = try_create(endpoint(url=url)).json()["message"]
    assert problem.field == "spec.url"
    assert problem.message in refusal
    assert "hunter2" not in refusal + problem.message


def test_status_is_stored_whole_and_shown_by_kubectl(apiserver, namespace):
    apiserver.apply(namespace, endpoint(url=URL), route())
    ready = Condition(
        type="Ready",
        status="False",
        reason="Down",
        message="nobody answers",
        last_transition_time="2026-01-01T00:00:00Z",
        observed_generation=1,
    )
    server = ServerStatus(name="gpu:11434", ready=False, message="refused", degraded="hangs", version="1")
    statuses = {
        ("oep", "gpu"): EndpointStatus(
            conditions=[ready], ready_servers="0/1", servers=[server], models=["m"]
        ),
        ("mroute", "chat"): RouteStatus(conditions=[ready], names=["chat:latest"], servers=0),
    }
    for (kind, name), status in statuses.items():
        written = status.model_dump(by_alias=True, exclude_none=True)
        patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": written})]
        apiserver.kubectl("patch", "-n", namespace, kind, name, *patch)
        assert apiserver.get(namespace, kind, name)["status"] == written
    table = " ".join(apiserver.kubectl("get", "-n", namespace, "corral").split())
    assert f"gpu {URL} 0/1 False nobody answers" in table
    assert "chat chat:latest smol 0 False nobody answers" in table


@pytest.mark.parametrize("output", ["yaml", "json"])
def test_what_kubectl_prints_loads_as_the_same_pool(output, apiserver, namespace, tmp_path):
    pool = [
        endpoint(service={"name": "ollama"}, auth={"secretRef": {"name": "up"}}),
        route(aliases=["gpt-4o"], keepAlive=-1, options={"min_p": 1e-7, "top_k": 4, "stop": ["1e3", "no"]}),
        secret("up", "upstream", token="t"),
        secret("alice", "api-key", key="k", admin="true"),
        service(),
        endpoint_slice(pod("a", "10.0.0.1"), pod("b", "10.0.0.2", ready=False)),
    ]
    apiserver.apply(namespace, *pool)
    kinds = "oep,mroute,secrets,services,endpointslices"
    file = tmp_path / f"pool.{output}"
    file.write_text(apiserver.kubectl("get", "-n", namespace, kinds, "-o", output, "--show-managed-fields"))
    loaded = load_pool([file])
    assert loaded.problems == []
    assert loaded.snapshot == compile_pool(pool).snapshot
    assert len(loaded.snapshot.endpoints[0].servers) == 2
