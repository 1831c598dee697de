"""One grammar serves resources, --session-ttl, the chart and a client's keep_alive."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.config.settings import TTL_UNITS, read_ttl
from corral_gateway.wire import ollama
from corral_pool.compiler import compile_pool
from corral_pool.duration import SECONDS_IN, duration_pattern, parse_duration
from tests.lab.tools import ROOT
from tests.pool.builders import route


def keep_alive(text):
    [compiled] = compile_pool([route(keepAlive=text)]).snapshot.routes
    return compiled.keep_alive


@pytest.mark.parametrize(
    ("text", "seconds"), [("1d", 86400), ("1.5d", 129_600), ("1d12h", 129_600), ("30m1h", 5400), ("90s", 90)]
)
def test_a_route_and_a_flag_read_a_duration_alike(text, seconds):
    assert keep_alive(text) == read_ttl(text) == seconds


@given(st.lists(st.tuples(st.integers(0, 999_999_999), st.sampled_from(list(SECONDS_IN))), min_size=1))
def test_terms_add_up_in_any_order(terms):
    text = "".join(f"{number}.25{unit}" for number, unit in terms)
    assert parse_duration(text) == pytest.approx(sum((n + 0.25) * SECONDS_IN[unit] for n, unit in terms))


@given(st.text("019.-+ \ndhmsnuµe٣", max_size=8))
def test_any_text_is_a_duration_or_none(text):
    seconds = parse_duration(text)
    assert seconds is None or (seconds >= 0 and text[0] in "019" and text[-1] in "dhms")


def test_a_keep_alive_stays_within_what_ollama_can_count():
    assert keep_alive("999999h999999m999999m999999m") == 999_999 * (3600 + 3 * 60)
    assert 100 * 365 * 86400 < keep_alive("999999999d") < 2**63 / 1e9


def test_the_chart_checks_a_ttl_by_the_same_grammar():
    schema = json.loads((ROOT / "charts/corral/values.schema.json").read_text())
    ttl = schema["properties"]["sessions"]["properties"]["ttl"]
    assert ttl["pattern"] == f"^$|^{duration_pattern(TTL_UNITS)}$"


@pytest.mark.parametrize(
    ("written", "unloads"),
    [
        *((zero, True) for zero in ("0", "0.0", "0e0", '"0"', '"0s"', '"0.0m"', '"0h0m0s"', '"\\u0030s"')),
        *((other, False) for other in ("1", "-1", "1e999", '"0h1m"', '"0d"', '"0x"', "false", "null", "[]")),
    ],
)
def test_only_a_keep_alive_that_ollama_reads_as_zero_unloads(written, unloads):
    request = ollama.CHAT.read(f'{{"model": "m", "keep_alive": {written}}}'.encode(), b"application/json")
    assert ollama.CHAT.unloads(request) == unloads
