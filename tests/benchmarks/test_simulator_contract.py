"""The same scripts on the simulated server and on a real Ollama must show the same facts."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from benchmarks.fleet.clock import Clock
from benchmarks.fleet.server import EMBEDDER, Machine, Request, Server
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for

MODELS = ("smol", "smol-q8", "minilm")
_TOPICS = ("Rivers run down to the sea. ", "Seven cats sat on a wall. ", "Bread needs flour and time. ")
# The schema keeps the model from stopping.
_NUMBERS = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 900}
_ENDLESS = {"model": "smol-q8", "prompt": "Count.", "format": _NUMBERS}


class Real:
    """Calls models by their rank in the order of their weights' paths, as the simulator does."""

    def __init__(self, server):
        self.server = server
        self.http = httpx.Client(base_url=server.url, trust_env=False, timeout=120)
        self.names = sorted(MODELS, key=self._weights)

    def _weights(self, name):
        modelfile = self.http.post("/api/show", json={"model": name}).json()["modelfile"]
        return re.search(r"^FROM (.*)", modelfile, re.MULTILINE)[1]

    def _loads(self):
        return len(set(re.findall(r'msg="starting runner".* --model .* --port (\d+)', self.server.log())))

    def loaded(self):
        names = [entry["name"].removesuffix(":latest") for entry in self.http.get("/api/ps").json()["models"]]
        return sorted(map(self.names.index, names))

    def use(self, rank):
        before, name = self._loads(), self.names[rank]
        path = "/api/embed" if name == "minilm" else "/api/generate"
        self.http.post(path, json={"model": name}).raise_for_status()
        return self._loads() > before

    def turn(self, chat, number):
        body = {"model": "smol-q8", "prompt": _TOPICS[chat] * (4 + number), "raw": True}
        self.http.post("/api/generate", json=body | {"options": {"num_predict": 1}}).raise_for_status()
        return int(re.findall(r"loading cache slot.* used=(\d+)", self.server.log())[-1]) > 10


class Simulated:
    def __init__(self):
        self.server = Server(Clock(), dict.fromkeys("012", 1.0), Machine(most_models=2, parallel=2))

    def _run(self, request):
        self.server.send(request)
        self.server.clock.run(self.server.clock.now + 5)
        return request

    def loaded(self):
        return sorted(map(int, self.server.loaded()))

    def use(self, rank):
        return self._run(Request(str(rank))).loaded

    def turn(self, chat, number):
        return self._run(Request("0", ((chat, 7 * (4 + number)),), 1)).cached > 10


def _start(workdir, most_models, parallel=2):
    env = {"OLLAMA_MAX_LOADED_MODELS": str(most_models), "OLLAMA_NUM_PARALLEL": str(parallel)}
    return Ollama(workdir, env | {"OLLAMA_CONTEXT_LENGTH": "512", "OLLAMA_DEBUG": "1"}, MODELS)


@pytest.fixture
def real(tmp_path):
    with _start(tmp_path, 2) as server:
        real = Real(server)
        with closing(real.http):
            yield real


def test_the_same_requests_load_and_the_same_models_are_evicted(real):
    def script(server):
        return [(server.use(rank), server.loaded()) for rank in (1, 0, 0, 2, 1, 0)]

    facts = script(real)
    assert facts == script(Simulated())
    assert facts[3] == (True, [1, 2])  # the model that was used last went


def test_the_same_turns_find_their_prefix_cached(real):
    def script(server):
        return [server.turn(chat, number) for number, chat in enumerate((0, 0, 1, 1, 0, 2, 0, 0))]

    facts = script(real)
    assert facts == script(Simulated())
    assert set(facts) == {True, False}


def test_a_request_for_the_loaded_model_overtakes_a_swap_that_waits(tmp_path):
    clock, simulated = Clock(), []
    server = Server(clock, {"old": 1.0, "new": 1.0}, Machine(most_models=1))
    for name, model, output in (("long", "old", 500), ("swap", "new", 1), ("late", "old", 1)):
        server.send(Request(model, ((0, 10),), output, on_done=lambda name=name: simulated.append(name)))
        clock.run(clock.now + 2)
    clock.run(100)

    order = []
    with (
        _start(tmp_path, 1) as ollama,
        httpx.Client(base_url=ollama.url, trust_env=False, timeout=120) as http,
        ThreadPoolExecutor(1) as threads,
    ):

        def call(name, path, **body):
            http.post(path, json=body).raise_for_status()
            order.append(name)

        with http.stream("POST", "/api/generate", json=_ENDLESS):
            swap = threads.submit(call, "swap", "/api/embed", model="minilm", input="x")
            wait_for(lambda: "waiting for pending requests to complete" in ollama.log(), "the swap to wait")
            call("late", "/api/generate", model="smol-q8", prompt="Hi", options={"num_predict": 1})
            order.append("long")
        swap.result()
    assert order == simulated == ["late", "long", "swap"]


def _simulate(machine, *requests):
    """Sends the requests a second apart, to a server that has the first one's model loaded."""
    server = Server(Clock(), dict.fromkeys(("old", "new", EMBEDDER), 1.0), machine)
    for request in (Request(requests[0].model), *requests):
        server.send(request)
        server.clock.run(server.clock.now + (1 if request.prompt else 2))
    server.clock.run(100)
    return server


def test_keep_alive_0_unloads_a_model_once_all_its_requests_have_ended(real):
    long, short = Request("old", ((0, 10),), 500), Request("old", ((1, 10),), 1, unloads=True)
    simulated, server = [], Server(Clock(), {"old": 1.0}, Machine())
    for request in (long, short):
        request.on_done = lambda: simulated.append(bool(server.loaded()))
        server.send(request)
    server.clock.run(100)

    with real.http.stream("POST", "/api/generate", json=_ENDLESS):
        body = {"model": "smol-q8", "prompt": "Hi", "options": {"num_predict": 1}, "keep_alive": 0}
        real.http.post("/api/generate", json=body).raise_for_status()
        facts = [bool(real.loaded())]
    wait_for(lambda: not real.loaded(), "the model to be unloaded")
    assert [*facts, bool(real.loaded())] == simulated == [True, False]


def test_an_embedder_has_one_slot_whatever_the_setting(real):
    for rank in map(real.names.index, ("smol-q8", "minilm")):
        real.use(rank)
    slots = re.findall(r"Operation:commit .*?Parallel:(\d+)", real.server.log())
    server = _simulate(Machine(parallel=2), Request("old"), Request(EMBEDDER))
    assert [*map(int, slots)] == [len(runner.slots) for runner in server.runners.values()] == [2, 1]


@pytest.mark.parametrize(("waits_for", "shows_in"), [("slot", "total alone"), ("swap", "load")])
def test_where_a_wait_shows_in_the_durations(tmp_path, waits_for, shows_in):
    def where(total, load, prompt, output):
        parts = {"load": load, "work": prompt + output, "total alone": total - load - prompt - output}
        return max(parts, key=parts.get)

    late = Request("old" if waits_for == "slot" else "new", ((1, 10),), 1)
    _simulate(Machine(parallel=1, most_models=1), Request("old", ((0, 10),), 500), late)
    simulated = where(late.total_seconds, late.load_seconds, late.prompt_seconds, late.output_seconds)

    with (
        _start(tmp_path, 1, parallel=1) as ollama,
        httpx.Client(base_url=ollama.url, trust_env=False, timeout=120) as http,
        ThreadPoolExecutor(1) as threads,
    ):
        body = {"model": "smol-q8" if waits_for == "slot" else "smol", "prompt": "Hi", "stream": False}
        with http.stream("POST", "/api/generate", json=_ENDLESS) as long:
            waiting = threads.submit(http.post, "/api/generate", json=body | {"options": {"num_predict": 1}})
            # The wait lasts for these tokens, which is far longer than the one token of its own.
            assert len([*itertools.islice(long.iter_lines(), 100)]) == 100
        reply = waiting.result().raise_for_status().json()
    durations = (reply.get(f"{name}_duration", 0) for name in ("total", "load", "prompt_eval", "eval"))
    assert where(*durations) == simulated == shows_in
