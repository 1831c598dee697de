"""Each case goes to a real Ollama, and through a real gateway to its twin. The replies must match."""

import re
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from corral_gateway.wire.operations import OPERATIONS
from tests.conformance import discovery, inference, management, translated
from tests.conformance.shapes import observe
from tests.conformance.table import Request
from tests.lab.corral import Gateway
from tests.lab.models import store
from tests.lab.ollama import ALL, Ollama
from tests.lab.processes import wait_for
from tests.lab.registry import Registry
from tests.lab.tools import ROOT

CASES = [*discovery.CASES, *inference.CASES, *translated.CASES, *management.CASES, *management.WITHOUT_FLAGS]


class Twins:
    def __init__(self, http, ollama, gateway, registry):
        self._http, self._ollama, self._gateway, self._registry = http, ollama, gateway, registry

    def check(self, case):
        for request in case.after:
            self._send(request, self._ollama).raise_for_status()
            self._send(request, self._gateway).raise_for_status()
        direct = self._send(case.request, self._ollama)
        assert direct.status_code == case.status, f"Ollama itself: {direct.text}"
        assert case.says in direct.text

        expected, says = observe(direct), case.says
        if differs := case.differs:
            intended = differs.corral(expected) if callable(differs.corral) else differs.corral
            assert intended != expected, f"this case no longer shows the difference {differs.id}"
            expected, says = intended, says if differs.says is None else differs.says
        if case.settles:
            wait_for(lambda: observe(self._send(case.request, self._gateway)) == expected, "the next probe")
        relayed = self._send(case.request, self._gateway)
        assert observe(relayed) == expected, f"Ollama: {direct.text[:500]}\nCorral: {relayed.text[:500]}"
        assert says in relayed.text

    def replies(self, request):
        """Ollama's JSON, and Corral's."""
        return [self._send(request, side).raise_for_status().json() for side in (self._ollama, self._gateway)]

    def _send(self, request, server):
        return request.send(self._http, server.url, self._registry)


@contextmanager
def twins(workdir, models, *flags, registry=""):
    with ExitStack() as stack:
        direct, behind = (stack.enter_context(Ollama(workdir, models=models)) for _ in range(2))
        gateway = stack.enter_context(Gateway(workdir, "--endpoint", behind.url, *flags))
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=120))
        yield Twins(http, direct, gateway, registry)
        assert "Traceback" not in gateway.log(), gateway.log()


@pytest.fixture(scope="class")
def stocked(tmp_path_factory):
    with twins(tmp_path_factory.mktemp("twins"), ALL) as pair:
        yield pair


@pytest.fixture(scope="class")
def near_a_registry(tmp_path_factory):
    with (
        Registry(store()) as registry,
        twins(
            tmp_path_factory.mktemp("twins"),
            ["minilm"],
            "--allow-delete",
            registry=f"127.0.0.1:{registry.port}",
        ) as pair,
    ):
        yield pair


class TestDiscovery:
    @pytest.mark.parametrize("case", discovery.CASES, ids=str)
    def test_same_reply(self, stocked, case):
        stocked.check(case)


class TestInference:
    @pytest.mark.parametrize("case", inference.CASES, ids=str)
    def test_same_reply(self, stocked, case):
        stocked.check(case)


class TestTranslated:
    @pytest.mark.parametrize("case", translated.CASES, ids=str)
    def test_same_reply(self, stocked, case):
        stocked.check(case)

    @pytest.mark.parametrize(("path", "body"), translated.CONVERSATIONS)
    def test_the_model_reads_as_many_tokens(self, stocked, path, body):
        ollamas, corrals = (reply["usage"] for reply in stocked.replies(Request(path, body)))
        assert corrals == ollamas

    @pytest.mark.parametrize("body", translated.CHATS)
    def test_the_model_reads_the_same_prompt(self, stocked, body):
        request = Request("/v1/chat/completions", body | {"_debug_render_only": True})
        ollamas, corrals = (reply["_debug_info"] for reply in stocked.replies(request))
        assert corrals == ollamas

    @pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
    def test_a_seed_gives_the_same_text_under_the_default_sampling(self, stocked, path):
        body = inference.VALID[path] | {"temperature": None, "seed": 7, "max_tokens": 8}
        stocked.replies(Request(path, body))  # so that both have the same prompt in their cache
        ollamas, corrals = (reply["choices"] for reply in stocked.replies(Request(path, body)))
        assert corrals == ollamas

    @pytest.mark.parametrize("encoding", ["float", "base64"])
    def test_the_same_vectors(self, stocked, encoding):
        request = Request("/v1/embeddings", inference.EMBED | {"encoding_format": encoding, "dimensions": 8})
        ollamas, corrals = stocked.replies(request)
        assert corrals == ollamas


class TestManagement:
    @pytest.mark.parametrize("case", management.CASES, ids=str)
    def test_same_reply(self, near_a_registry, case):
        near_a_registry.check(case)


@pytest.mark.parametrize("case", management.WITHOUT_FLAGS, ids=str)
def test_management_without_flags(tmp_path, case):
    with twins(tmp_path, ["minilm"]) as pair:
        pair.check(case)


def test_the_manual_lists_exactly_the_differences_that_the_cases_show():
    page = (ROOT / "docs/compatibility.md").read_text()
    section = page.partition("\n## Intended differences\n")[2].partition("\n## ")[0]
    listed = re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE)
    assert sorted(listed) == sorted({case.differs.id for case in CASES if case.differs})


def test_every_route_that_runs_a_model_has_cases():
    assert OPERATIONS.keys() <= {case.request.line for case in CASES}
