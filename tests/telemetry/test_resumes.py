"""How a stream that stopped short shows in the metrics, the log, the trace and the status."""

import subprocess
from typing import get_args

import pytest

from corral_gateway.errors import ResumeOutcome
from tests.gateway.pools import endpoint
from tests.gateway.translating import CHAT
from tests.lab.browser import browser
from tests.lab.corral import COMMANDS
from tests.lab.fake_engine import FakeEngine
from tests.lab.processes import wait_for
from tests.lab.tools import ROOT
from tests.telemetry.observing import attributes, logged, series

WHY = "its request had `echo`"


@pytest.fixture
def stopped(fake, serve, collector):
    """A gateway whose first stream went from `a` to `b`, and whose second could not leave `b`."""
    engines = FakeEngine(cuts=[4], dies=True), FakeEngine()
    a, b = (fake(intercept=engine) for engine in engines)
    manifests = endpoint("a", a, protocol="OpenAI"), endpoint("b", b, protocol="OpenAI", priority=1)
    pool = serve(*manifests, env=collector.env)
    pool.chat(path=CHAT, stream=True)
    engines[1].cuts.append(4)
    pool.chat(path=CHAT, stream=True, echo=True)
    return pool, f"a/127.0.0.1:{a.port}", f"b/127.0.0.1:{b.port}"


def test_each_record_names_both_servers_or_says_why_not(stopped, collector):
    pool, a, b = stopped
    lines = logged(pool, 2)
    resumes = [resume for line in lines for resume in line["resumes"]]
    assert [{name: value for name, value in each.items() if name != "pause_ms"} for each in resumes] == [
        {"outcome": "resumed", "source": a, "target": b, "why_not": ""},
        {"outcome": "unsupported", "source": b, "target": "", "why_not": WHY},
    ]
    assert 0 <= resumes[0]["pause_ms"] <= lines[0]["total_ms"]
    assert (lines[0]["status"], lines[0]["endpoint"], lines[0]["prompt_ms"]) == (200, "b", None)

    counts = {labels: n for (name, labels), n in series(pool).items() if name == "corral_resumes_total"}
    assert counts == {
        frozenset({"model": "m:latest", "ollama_endpoint": name, "outcome": outcome}.items()): outcome == met
        for name, met in (("a", "resumed"), ("b", "unsupported"))
        for outcome in get_args(ResumeOutcome)
    }

    def events():
        found = [event for span in collector.spans() for event in span.events]
        return found if len(found) == 2 else None

    assert [(event.name, attributes(event)) for event in wait_for(events, "the events")] == [
        ("resume", {f"corral.resume.{name}": value for name, value in each.items() if value != ""})
        for each in resumes
    ]
    firsts = [attributes(span).get("gen_ai.response.time_to_first_chunk", 0) for span in collector.spans()]
    assert min(firsts) == 0

    latest = pool.http.get(f"{pool.admin_url}/status").json()["latest"]
    assert [request["resumes"] for request in reversed(latest)] == [[each] for each in resumes]
    command = [COMMANDS / "corral", "status", "--admin-url", pool.admin_url]
    env = {"PYTHONUTF8": "1", "COLUMNS": "200"}
    shown = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stdout
    assert f"resumed from {a} on {b} after " in shown
    assert f"stopped on {b}, not resumed: {WHY}" in shown


def test_the_page_has_them_in_the_requests_row(stopped, tmp_path):
    pool, a, b = stopped
    script = "return [...document.querySelectorAll('#latest .resume')].map(n => n.innerText)"
    with browser(tmp_path) as driver:
        driver.get(pool.admin_url)
        refused, resumed = wait_for(lambda: driver.execute_script(script), "the notes")
    assert refused == f"stopped on {b}, not resumed: {WHY}"
    assert resumed.startswith(f"resumed from {a} on {b} after ")


def test_a_turn_has_the_stops_of_its_model_calls(fake, serve):
    pool = serve(endpoint("a", fake(intercept=FakeEngine(cuts=[4, 4])), protocol="OpenAI"), sessions=True)
    reply = pool.http.post("/v1/chat", json={"model": "m", "input": "x", "stream": True})
    assert "Paris is big." in reply.text
    [line] = logged(pool, 1)
    assert [resume["outcome"] for resume in line["resumes"]] == ["resumed"] * 2
    assert pool.metric("corral_resumes_total") == 2


def test_the_manual_explains_each_outcome():
    section = (ROOT / "docs/metrics.md").read_text().partition("### Resumes")[2].partition("###")[0]
    assert [row.split("`")[1] for row in section.splitlines() if row.startswith("| `")][1:] == [
        *get_args(ResumeOutcome)
    ]
