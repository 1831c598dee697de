"""promtool runs each alert through three spells of 40 minutes: well, sick, and well again.

There are two pools with the same names in them. Only `sick` falls ill; `well` stays as it began.
"""

import itertools
import json
from typing import NamedTuple

import pytest

from tests.lab.prometheus import promtool
from tests.lab.tools import ROOT
from tests.monitoring.files import ALERTS, RULES

SPELL = 40
GATEWAYS = (0, 1)
LEADER, STANDBY = 2, 3
SCRAPES = {
    "annotations": 'job="kubernetes-pods",app_kubernetes_io_name="corral",instance="{namespace}-{pod}:2331"',
    "podmonitor": 'job="{namespace}/corral",pod="pod-{pod}",instance="{namespace}-{pod}:2331"',
}


class Series(NamedTuple):
    """A counter's value is its growth a minute. A function is given the minute; `stale` ends a series."""

    name: str
    labels: str
    well: object
    sick: object = None
    pods: tuple = GATEWAYS

    def values(self, namespace):
        sick = self.sick if namespace == "sick" and self.sick is not None else self.well
        spells = [self.well] * SPELL + [sick] * SPELL + [self.well] * SPELL
        values = [value(minute) if callable(value) else value for minute, value in enumerate(spells)]
        is_counter = self.name.endswith(("_total", "_bucket"))
        return " ".join(map(str, itertools.accumulate(values) if is_counter else values))


def first_tokens(model, slow, slow_when_sick):
    """Of 100 streams a minute, the slow ones take between 30 and 60 seconds."""
    name = "time_to_first_token_seconds_bucket"
    return [
        Series(name, f'model="{model}",le="30.0"', 100 - slow, 100 - slow_when_sick),
        *(Series(name, f'model="{model}",le="{bound}"', 100) for bound in ("60.0", "+Inf")),
    ]


def now(minute):
    return 60 * minute


OPTIONAL = [
    Series("endpoint_optional", 'ollama_endpoint="gpu"', 0),
    Series("endpoint_optional", 'ollama_endpoint="laptop"', 1),
]
OPERATORS = [
    Series("operator_leader", "", 1, pods=(LEADER,)),
    Series("operator_leader", "", 0, pods=(STANDBY,)),
]
COLD = 'ollama_endpoint="cold"'
# It is wanted, and a start from zero that never ends has an alert of its own.
STARTING = [Series("endpoint_wanted", COLD, 0, 1), Series("endpoint_ready_servers", COLD, 0)]
# Each 20 minutes it is wanted, and its server is up 8 minutes later.
SLOW_STARTS = [
    Series("endpoint_wanted", 'ollama_endpoint="slow"', lambda minute: int(minute % 20 < 15)),
    Series(
        "operator_desired_servers",
        'ollama_endpoint="slow"',
        lambda minute: int(minute % 20 < 15),
        pods=(LEADER,),
    ),
    Series("endpoint_ready_servers", 'ollama_endpoint="slow"', lambda minute: int(8 <= minute % 20 < 15)),
]
SYNC = "operator_last_sync_timestamp_seconds"

# The alert, the labels it must fire with, and the series. Those that it must not fire for are near misses.
CASES = {
    "a server is down for all gateways": (
        "CorralServerDown",
        'ollama_endpoint="gpu",server="a"',
        [
            *OPTIONAL,
            Series("endpoint_up", 'ollama_endpoint="gpu",server="a"', 1, 0),
            Series("endpoint_up", 'ollama_endpoint="gpu",server="b"', 1, 0, pods=(0,)),
            Series("endpoint_up", 'ollama_endpoint="gpu",server="b"', 1, pods=(1,)),
            Series("endpoint_up", 'ollama_endpoint="laptop",server="a"', 1, 0),
            *STARTING,
            Series("endpoint_up", f'{COLD},server="a"', 0),
        ],
    ),
    "one of several servers is down in an endpoint that scales to zero": (
        "CorralServerDown",
        f'{COLD},server="b"',
        [
            Series("endpoint_wanted", COLD, 1),
            Series("endpoint_ready_servers", COLD, 2, 1),
            Series("endpoint_up", f'{COLD},server="b"', 1, 0),
        ],
    ),
    "an endpoint is empty": (
        "CorralEndpointEmpty",
        'ollama_endpoint="gpu"',
        [
            *OPTIONAL,
            Series("endpoint_ready_servers", 'ollama_endpoint="gpu"', 2, 0),
            Series("endpoint_ready_servers", 'ollama_endpoint="laptop"', 1, 0),
            *STARTING,
        ],
    ),
    "a model has no server": (
        "CorralModelHasNoServer",
        'model="m"',
        [
            Series("model_ready_servers", 'model="m"', 1, 0),
            Series("model_ready_servers", 'model="n"', 2, 1),
            Series("model_ready_servers", 'model="cold"', 0),
            Series("model_on_demand", 'model="cold"', 1),
        ],
    ),
    "requests want a server while no operator runs": (
        "CorralNoServerStarts",
        COLD,
        [*STARTING, *SLOW_STARTS],
    ),
    "the operator wants a server for a first pull": (
        "CorralNoServerStarts",
        COLD,
        [
            Series("endpoint_wanted", COLD, 0),
            Series("endpoint_ready_servers", COLD, 0),
            Series("operator_desired_servers", COLD, 0, 1, pods=(LEADER,)),
        ],
    ),
    "a second server does not come": (
        "CorralScaleUpStalled",
        COLD,
        [
            *SLOW_STARTS,
            Series("endpoint_ready_servers", COLD, 1),
            Series("operator_desired_servers", COLD, 1, 2, pods=(LEADER,)),
        ],
    ),
    "one gateway's queue is full": (
        "CorralQueueSaturated",
        'model="m"',
        [
            *(Series("queue_limit", f'model="{model}"', 100) for model in "mn"),
            Series("queue_depth", 'model="m"', 0, 90, pods=(0,)),
            Series("queue_depth", 'model="m"', 0, pods=(1,)),
            Series("queue_depth", 'model="n"', 60),
            *(Series(name, 'model="unqueued"', 0) for name in ("queue_depth", "queue_limit")),
        ],
    ),
    "requests time out in a queue": (
        "CorralQueueRefusing",
        "",
        [
            Series("refusals_total", 'cause="queue_timeout"', 0, 1),
            Series("refusals_total", 'cause="bad_key"', 9),
        ],
    ),
    "requests fail on one gateway": (
        "CorralErrorRate",
        'model="m"',
        [
            Series("requests_total", 'model="m",status="200"', 100),
            Series("requests_total", 'model="m",status="502"', 8, 20, pods=(0,)),
            *(Series("requests_total", f'model="m",status="{status}"', 4) for status in (429, 499)),
            Series("requests_total", 'model="rare",status="500"', lambda minute: int(minute % SPELL == 35)),
        ],
    ),
    "first tokens are slow": (
        "CorralSlowFirstToken",
        'model="m"',
        [*first_tokens("m", 0, 10), *first_tokens("n", 4, 4)],
    ),
    "two gateways load one model by turns": (
        "CorralModelThrashing",
        'ollama_endpoint="gpu",model="m"',
        [
            Series("model_loads_total", 'ollama_endpoint="gpu",model="m"', 0, 0.25),
            Series("model_loaded", 'ollama_endpoint="gpu",model="m",server="0"', 1),
            Series("model_loads_total", 'ollama_endpoint="gpu",model="wide"', 0.25),
            *(
                Series("model_loaded", f'ollama_endpoint="gpu",model="wide",server="{n}"', 1)
                for n in range(3)
            ),
        ],
    ),
    "one gateway stays behind while the config keeps changing": (
        "CorralConfigNotDelivered",
        "",
        [
            *OPERATORS,
            Series("operator_config_revision", "", lambda minute: minute + 2, pods=(LEADER,)),
            Series("operator_config_revision", "", 999, pods=(STANDBY,)),
            Series("config_revision", "", lambda minute: minute + 1, pods=(0,)),
            Series("config_revision", "", lambda minute: minute + 1, SPELL, pods=(1,)),
        ],
    ),
    "a manifest file is broken": (
        "CorralConfigFileBroken",
        'file="keys.yaml"',
        [
            Series("config_errors", 'file=""', 0),
            Series("config_errors", 'file="keys.yaml"', "stale", 1),
            Series("config_errors", 'file="saved.yaml"', lambda minute: "stale" if minute % 3 else 1),
        ],
    ),
    "the leader stops syncing": (
        "CorralOperatorStalled",
        "",
        [
            *OPERATORS,
            Series("config_revision", "", 1),
            Series(SYNC, "", now, now(SPELL), pods=(LEADER,)),
            Series(SYNC, "", 0, pods=(STANDBY,)),
        ],
    ),
    "the operator is gone": (
        "CorralOperatorStalled",
        "",
        [
            Series("config_revision", "", 1),
            Series("operator_leader", "", 1, "stale", pods=(LEADER,)),
            Series(SYNC, "", now, "stale", pods=(LEADER,)),
        ],
    ),
    "no gateway is scraped": ("CorralNoGateway", "", [*OPERATORS, Series("config_revision", "", 1, "stale")]),
    "one gateway loses Valkey": (
        "CorralValkeyLost",
        "",
        [Series("valkey_up", "", 1, 0, pods=(0,)), Series("valkey_up", "", 1, pods=(1,))],
    ),
    "a key nears the end of a day's budget": (
        "CorralBudgetNearlyUsed",
        'key="ann",period="day"',
        [
            Series("budget_used_ratio", 'key="ann",period="day"', 0.1, 0.8),
            Series("budget_used_ratio", 'key="ann",period="month"', 0.79),
        ],
    ),
    "a team is past a month's budget": (
        "CorralBudgetNearlyUsed",
        'team="ml",period="month"',
        [Series("budget_used_ratio", 'team="ml",period="month"', 0.5, 1.1)],
    ),
    "one gateway cannot reach the ledger": (
        "CorralUsageWaiting",
        "",
        [
            Series("usage_unsent_rows", "", 0, 7, pods=(0,)),
            Series("usage_unsent_rows", "", lambda minute: int(minute % 20 > 15), pods=(1,)),
        ],
    ),
    "a gateway drops usage for one minute": (
        "CorralUsageLost",
        "",
        [Series("usage_dropped_total", "", 0, lambda minute: int(minute == SPELL + 20))],
    ),
}


def selector(name, *labels):
    return name + "{" + ",".join(filter(None, labels)) + "}"


def unit_test(alert, labels, all_series, scrape):
    inputs = [
        {
            "series": selector(
                f"corral_{series.name}",
                series.labels,
                f'namespace="{namespace}"',
                scrape.format(namespace=namespace, pod=pod),
            ),
            "values": series.values(namespace),
        }
        for namespace in ("sick", "well")
        for series in all_series
        for pod in series.pods
    ]
    firing = (
        f'max without (alertname, alertstate, severity) (ALERTS{{alertname="{alert}",alertstate="firing"}})'
    )
    fired = [{"labels": selector("", labels, 'namespace="sick"'), "value": 1}]
    expected = {SPELL - 1: [], SPELL + 2: [], 2 * SPELL - 1: fired, 3 * SPELL - 1: []}
    checks = [{"expr": firing, "eval_time": f"{at}m", "exp_samples": found} for at, found in expected.items()]
    return {"interval": "1m", "input_series": inputs, "promql_expr_test": checks}


@pytest.mark.parametrize("case", CASES)
def test_an_alert_fires_once_and_clears(case, tmp_path):
    tests = [unit_test(*CASES[case], scrape) for scrape in SCRAPES.values()]
    file = tmp_path / "test.yaml"
    file.write_text(json.dumps({"rule_files": [str(ALERTS)], "evaluation_interval": "1m", "tests": tests}))
    assert "SUCCESS" in promtool("test", "rules", file)


def test_promtool_accepts_the_rules():
    assert f"{len(RULES)} rules found" in promtool("check", "rules", ALERTS)


def test_every_alert_has_a_case_and_its_runbook_line_in_the_manual():
    assert {alert for alert, _, _ in CASES.values()} == RULES.keys()
    rows = [
        line for line in (ROOT / "docs/alerts.md").read_text().splitlines() if line.startswith("| `Corral")
    ]
    for row, (alert, rule) in zip(rows, RULES.items(), strict=True):
        assert row.startswith(f"| `{alert}` | {rule['labels']['severity']} | {rule['for']} |")
        assert row.endswith(f"| {rule['annotations']['runbook']} |")
