"""Which models have a series of `corral_model_ready_servers`, and so can alert."""

import pytest

from corral_gateway.inventory.catalog import build_catalog
from corral_gateway.inventory.expected import placeholders
from corral_gateway.telemetry.gauges import ready_servers
from corral_pool.snapshot import Backend, DeclaredModel, Endpoint, Route, Snapshot
from tests.gateway.test_lacking import server

CHAT = Route(name="chat", names=("chat:latest",), backends=(Backend(model="m:latest"),))
ASLEEP = server("laptop", "m", probed="down", optional=True)


@pytest.mark.parametrize(
    ("spec", "servers", "expected"),
    [
        ({}, [], {"m:latest": 0, "chat:latest": 0}),
        ({}, [server("other", "M")], {"M:latest": 1, "chat:latest": 1}),
        ({}, [server("other", "m", drain=True)], {"m:latest": 0, "chat:latest": 0}),
        ({}, [ASLEEP], {"m:latest": 0, "chat:latest": 0}),
        ({"routes_only": True}, [], {"chat:latest": 0}),
        ({"routes_only": True}, [ASLEEP], {"chat:latest": 0}),
        ({"optional": True}, [], {}),
        ({"optional": True}, [ASLEEP], {}),
    ],
)
def test_a_model_that_an_empty_endpoint_declares_is_missed_unless_that_is_optional(spec, servers, expected):
    empty = Endpoint(name="empty", models=(DeclaredModel(name="m:latest"),), **spec)
    expecting = placeholders(Snapshot(endpoints=(empty,)), {})
    assert ready_servers(build_catalog([CHAT], servers, None, expecting)) == expected
