"""Schemathesis sends valid and invalid requests to every route, before a real Ollama."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.specs.openapi import checks

from corral_gateway.reference import optional
from corral_gateway.reference.document import document, entries
from corral_gateway.reference.entry import EXAMPLE_EMBEDDER, EXAMPLE_MODEL
from corral_gateway.wire.ollama import LOAD_OPTIONS
from tests.reference.conftest import KEY

SCHEMA = schemathesis.openapi.from_dict(document())
CHECKS = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]
_LENGTHS = ("num_predict", "max_tokens", "max_output_tokens")


def pinned_names(entry, stack):
    """A random name would reach no model, or would send Ollama to a registry on the internet."""
    path = entry.path
    if entry in optional.ENTRIES:
        return {"model": entry.example["model"]}
    if path == "/api/pull":
        return {"model": stack.pullable, "name": stack.pullable}
    if path == "/api/create":
        return {"model": "made", "name": "made", "from": EXAMPLE_MODEL}
    if path in ("/api/copy", "/api/delete"):
        return {"source": EXAMPLE_MODEL}
    return {"model": EXAMPLE_EMBEDDER if "embed" in path else "gemma4" if "audio" in path else EXAMPLE_MODEL}


def tame(fields, names):
    """Pins the names, keeps answers short, and keeps the model loaded as it is."""
    for key, value in list(fields.items()):
        name, is_number = key.casefold(), isinstance(value, int | float) and not isinstance(value, bool)
        if name in names and isinstance(value, str) and value:
            fields[key] = names[name]
        elif name in _LENGTHS and is_number:
            fields[key] = 2
        elif name == "remote_host" or (name in (*LOAD_OPTIONS, "keep_alive") and is_number):
            del fields[key]
        elif name in ("options", "parameters") and isinstance(value, dict):
            tame(value, {})


@pytest.fixture(scope="module")
def session_id(stack):
    return stack.http.post("/v1/chat", json={"input": "Hello"}).raise_for_status().json()["session_id"]


@pytest.mark.parametrize("mode", schemathesis.GenerationMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("entry", [entry for _, entry in entries()], ids=lambda e: f"{e.method} {e.path}")
def test_no_500_and_no_reply_outside_the_schema(stack, session_id, entry, mode):
    if mode.is_negative and not (entry.body or entry.parameters):
        mode = schemathesis.GenerationMode.POSITIVE  # there is no input to get wrong

    @settings(max_examples=8, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(SCHEMA[entry.path][entry.method].as_strategy(generation_mode=mode))
    def send(case):
        if isinstance(case.body, dict):
            tame(case.body, pinned_names(entry, stack))
            if entry.path == "/api/pull" and isinstance(case.body.get("insecure", False), bool):
                case.body["insecure"] = True  # the registry has no TLS
        if "{id}" in entry.path and entry.method != "DELETE" and mode.is_positive:
            case.path_parameters["id"] = session_id
        reply = case.call(stack.gateway.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)
        assert reply.status_code != 500, f"{case.body!r}: {reply.text}"
        case.validate_response(reply, checks=CHECKS)

    send()
