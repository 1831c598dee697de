"""A real Prometheus scrapes the operator and two gateways that share a Valkey and a real Ollama."""

import json
import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.gateway.pools import bearer, key
from tests.lab.ollama import Ollama
from tests.lab.processes import free_port
from tests.lab.prometheus import Prometheus, promtool
from tests.lab.valkey import Valkey
from tests.monitoring.files import ALERTS, DASHBOARD, RULES, panel_queries
from tests.operator.harness import QUESTION, Pool, endpoint, route, secret
from tests.operator.workloads import rights, scaling_endpoint, workload
from tests.pool.builders import service
from tests.telemetry.observing import series as samples_of

NAMESPACE = "monitored"
CHAT = {"model": "chat", "messages": QUESTION}
NATIVE, OPENAI = {"options": {"num_predict": 6}}, {"max_tokens": 6}
LOAD = [
    ("ann", "/api/chat", {**CHAT, **NATIVE}),
    ("bob", "/api/generate", {"model": "smol", "prompt": "Count to 50.", "stream": False, **NATIVE}),
    ("ann", "/v1/chat/completions", {**CHAT, **OPENAI}),
    (
        "bob",
        "/v1/chat/completions",
        {**CHAT, **OPENAI, "stream": True, "stream_options": {"include_usage": True}},
    ),
    ("bob", "/api/embed", {"model": "minilm", "input": ["one", "two words"]}),
]


def ask(pool, gateway, caller, path, body):
    """The counts in the reply, by caller, model and type."""
    reply = pool.http.post(gateway.url + path, json=body, headers=bearer(caller)).raise_for_status()
    last = json.loads([line for line in reply.text.splitlines() if "{" in line][-1].removeprefix("data: "))
    if usage := last.get("usage"):
        prompt, completion = usage["prompt_tokens"], usage["completion_tokens"]
    else:
        prompt, completion = last["prompt_eval_count"], last.get("eval_count", 0)
    model = "minilm:latest" if body["model"] == "minilm" else "smol:latest"
    return Counter({(caller, model, "prompt"): prompt, (caller, model, "completion"): completion})


def wait_for_scrapes(prometheus):
    [now] = prometheus.query("vector(time())").values()
    prometheus.expect({(): 3}, f"count(timestamp(up) > {now} and up == 1)")


@pytest.fixture(scope="module")
def site(apiserver, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("monitoring")
    apiserver.kubectl("create", "namespace", NAMESPACE)
    with Pool(apiserver, NAMESPACE, workdir) as pool, ThreadPoolExecutor(4) as threads:
        # Its own Ollama, so that the gateways have to load the models.
        ollama = pool.enter_context(Ollama(workdir, models=["smol", "minilm"]))
        valkey = pool.enter_context(Valkey(workdir))
        pool.apply(
            endpoint("cpu", url=ollama.url),
            endpoint("dead", url=f"http://127.0.0.1:{free_port()}"),
            endpoint("asleep", url=f"http://127.0.0.1:{free_port()}", optional=True),
            endpoint("zero", service={"name": "zero"}, models=[{"name": "declared"}]),
            service("zero"),
            scaling_endpoint(min=0),
            service(),
            workload(replicas=0),
            *rights(),
            route("chat", "smol"),
            route("orphan", "missing"),
            key("ann", tokensPerDay="1000000"),
            key("bob", team="ml"),
            secret("ml", "api-key", team="ml", tokensPerMonth="1000000"),
        )
        gateways = [pool.gateway(), pool.gateway()]
        operator = pool.operator(*gateways).start()
        pool.synced(operator)
        pool.mount()
        for gateway in gateways:
            gateway.command += ["--valkey", valkey.url, "--replicas", "2"]
        list(threads.map(lambda gateway: gateway.start(), gateways))
        programs = [operator, *gateways]
        targets = {each.admin_url: {"namespace": NAMESPACE} for each in programs}
        prometheus = pool.enter_context(Prometheus(workdir, targets, ALERTS))
        ready = (
            'count(corral_model_ready_servers{model="chat:latest"} == 1 and on (instance) corral_valkey_up)'
        )
        prometheus.expect({(): 2}, ready)
        tokens = Counter()
        for _ in range(2):  # a rate needs two samples
            asked = [threads.submit(ask, pool, gateway, *request) for request in LOAD for gateway in gateways]
            tokens = sum((each.result() for each in asked), tokens)
            assert pool.chat(gateways[0], "chat", key="not-a-key").status_code == 401
            wait_for_scrapes(prometheus)
        yield SimpleNamespace(
            prometheus=prometheus, programs=programs, tokens=tokens, valkey=valkey, ollama=ollama
        )


def test_token_totals_equal_the_sum_of_the_replies(site):
    assert len(site.tokens) == 5
    totals = "sum by (key, model, type) (corral_tokens_total) > 0"
    site.prometheus.expect(site.tokens, totals, "key", "model", "type")
    site.prometheus.expect({(): 2}, "count(sum by (instance) (corral_tokens_total) > 0)")
    # Each series began at 0, so a rate misses no first request.
    assert site.prometheus.query("max(min_over_time(corral_tokens_total[1h]))") == {(): 0}


def test_promtool_accepts_the_metrics(site):
    for each in site.programs:
        promtool("check", "metrics", input=each.metrics())


def test_queries_name_only_metrics_and_labels_that_exist(site):
    queries = [rule["expr"] for rule in RULES.values()]
    queries += [query for panel in panel_queries(NAMESPACE).values() for query in panel]
    queries += [variable["query"] for variable in DASHBOARD["templating"]["list"][1:]]
    exported = [sample for program in site.programs for sample in samples_of(program)]
    for query in queries:
        labels = set()
        for name in re.findall(r"corral_\w+", query):
            series = site.prometheus.get("series", **{"match[]": name})
            assert series, f"nothing exports {name}"
            labels.update(*series)
            # Prometheus drops a label while its value is empty.
            labels.update(label for found, pairs in exported if found == name for label, _ in pairs)
        grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        assert {*grouped, *re.findall(r'(\w+)(?:=|=~|!=)"', query)} <= labels, query


def test_every_panel_shows_its_own_pool(site):
    def numbers(query):
        return [value for value in site.prometheus.query(query).values() if not math.isnan(value)]

    panels = panel_queries(NAMESPACE)
    for title, queries in panels.items():
        for query in queries:
            site.prometheus.wait_for(lambda query=query: numbers(query), f"data in {title}")
    for title, queries in panel_queries("another").items():
        assert [*map(numbers, queries)] == [[0] if title == "Gateways" else []] * len(queries), title
    expected = {"Gateways": 2, "Servers down": 1, "Models with no server": 2, "Failed requests": 0}
    for title, value in {**expected, "Servers with the model loaded": 1}.items():
        site.prometheus.expect({(): value}, f"max({panels[title][0]})")


def test_the_thrashing_alert_finds_the_servers_of_a_load(site):
    ratio = RULES["CorralModelThrashing"]["expr"].rpartition(">")[0]
    assert site.prometheus.query(ratio, "model").keys() == {("smol:latest",), ("minilm:latest",)}


def test_alerts_start_for_real_faults_and_no_others(site):
    prometheus = site.prometheus

    def wait_for_alerts(expected):
        active = 'ALERTS{alertname!="CorralSlowFirstToken"}'  # which a busy machine may well set off
        prometheus.expect(dict.fromkeys(expected, 1), active, "alertname", "ollama_endpoint", "model")

    faults = {
        ("CorralServerDown", "dead", ""),
        ("CorralEndpointEmpty", "dead", ""),
        ("CorralModelHasNoServer", "", "orphan:latest"),
        ("CorralEndpointEmpty", "zero", ""),
        ("CorralModelHasNoServer", "", "declared:latest"),
        ("CorralNoServerStarts", "gpu", ""),  # for its first pull
    }
    wait_for_alerts(faults)
    site.valkey.stop()
    site.ollama.stop()
    wait_for_alerts(
        {
            *faults,
            ("CorralValkeyLost", "", ""),
            *((alert, "cpu", "") for alert in ("CorralServerDown", "CorralEndpointEmpty")),
            *(("CorralModelHasNoServer", "", f"{model}:latest") for model in ("chat", "smol", "minilm")),
        }
    )
    [group] = prometheus.get("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(RULES, "ok")
    for alert in prometheus.get("alerts")["alerts"]:
        assert not re.search(r"<error|<no value>|  | \.", alert["annotations"]["summary"])
