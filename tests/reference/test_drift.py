"""The reference is held to the app, and openapi.yaml to the reference."""

import subprocess
import sys

import schemathesis
from fastapi.routing import iter_route_contexts

from corral_gateway.app.client_app import ClientApp
from corral_gateway.app.gateway import Gateway
from corral_gateway.config.settings import Settings
from corral_gateway.reference.document import entries
from corral_gateway.wire.operations import OPERATIONS
from tests.lab.tools import ROOT

FILE = ROOT / "openapi.yaml"


def test_the_file_is_what_the_code_writes():
    written = subprocess.check_output([sys.executable, "-m", "corral_gateway.reference"], encoding="utf-8")
    assert FILE.read_text("utf-8") == written, "run: python -m corral_gateway.reference > openapi.yaml"


def test_the_file_is_valid_openapi():
    schemathesis.openapi.from_path(FILE).validate()


async def test_the_entries_are_exactly_the_routes_of_the_app(tmp_path):
    gateway = Gateway(Settings(endpoints=("http://127.0.0.1:1",), database=f"sqlite:///{tmp_path}/chats.db"))
    routes = iter_route_contexts(ClientApp(gateway).routes)
    served = [(method, route.path_format) for route in routes for method in route.methods]
    await gateway.aclose()
    served += [("POST", path) for path in OPERATIONS]
    assert sorted((entry.method, entry.path.rstrip("/") or "/") for _, entry in entries()) == sorted(served)


def test_every_body_has_an_example():
    assert [entry.path for _, entry in entries() if entry.body and not entry.example] == []


def test_starting_the_app_builds_no_reference():
    script = "import sys, corral_gateway.app.serve; print(*[m for m in sys.modules if 'way.reference.' in m])"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert loaded.split() == ["corral_gateway.reference.routes"]
