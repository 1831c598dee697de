"""Three real gateways on a real Valkey, and callers that keep them busy."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from tests.gateway.pools import Pool, bearer, endpoint, key
from tests.lab.fake_ollama import FakeOllama, Script
from tests.lab.processes import wait_for
from tests.lab.valkey import Valkey

PARALLEL = 2
KEYS = (
    key("free"),
    key("other"),
    key("few", maxConcurrent="2"),
    key("single", maxConcurrent="1"),
    key("slow", requestsPerMinute="40"),
    key("short", tokensPerMinute="2000"),
)


class Replicas(ExitStack):
    """`m` is on one server, `chat` on two others, and a fourth holds either `x` or `y`."""

    def __init__(self, workdir):
        super().__init__()
        self.workdir = workdir

    def __enter__(self):
        with ExitStack() as stack:
            self.valkey = stack.enter_context(Valkey(self.workdir))
            self.server = stack.enter_context(FakeOllama(loaded=["m:latest"]))
            self.swapper = stack.enter_context(
                FakeOllama(models=["x:latest", "y:latest"], loaded=["x:latest"])
            )
            # A prompt must cost something there, or its cache would be worth nothing.
            twins = [
                stack.enter_context(FakeOllama(["chat:latest"], ["chat:latest"], script=Script(delay=0.3)))
                for _ in range(2)
            ]
            manifests = [
                endpoint("one", self.server, parallel=PARALLEL),
                endpoint("swapper", self.swapper, parallel=2, maxLoadedModels=1),
                *(endpoint(f"twin-{number}", twin, parallel=4) for number, twin in enumerate(twins)),
                *KEYS,
            ]
            flags = "--valkey", self.valkey.url, "--replicas", "3"
            self.gateways = [Pool(self.workdir / str(number), manifests, *flags) for number in range(3)]
            for gateway in self.gateways:
                stack.push(gateway)
            with ThreadPoolExecutor() as threads:
                list(threads.map(Pool.start, self.gateways))
            self.push(stack.pop_all())
        return self

    def wait_until_sharing(self, up=True):
        wait_for(lambda: all(g.metric("corral_valkey_up") == up for g in self.gateways), f"Valkey up: {up}")

    def in_valkey(self, kind):
        """The sum of the `held` slots or the `open` requests that it has on record."""
        with self.valkey.client() as client:
            return sum(int(count) for name in client.keys(f"corral:{kind}:*") for count in client.hvals(name))

    def undisturbed(self, measure):
        """What `measure` gives in a run in which no gateway fell back, as one may on a busy machine."""

        def fallbacks():
            return sum(gateway.log().count("Going on without Valkey") for gateway in self.gateways)

        for _ in range(8):
            before = fallbacks()
            self.wait_until_sharing()
            result = measure()
            if fallbacks() == before:
                return result
        raise AssertionError("a gateway fell back in every run")

    @contextmanager
    def gate(self):
        """Answers for `m` stay open until the block ends."""
        gate = threading.Event()
        self.server.script = Script(gate=gate)
        try:
            yield
        finally:
            gate.set()
            self.server.script = Script()

    def running(self):
        return sum(seen.open for seen in self.server.seen)


class Load(ExitStack):
    """Callers that ask without a pause until the block ends. Any broken answer is raised then."""

    def __init__(self, gateways, callers_each, model="m", caller="free"):
        super().__init__()
        self._stop = threading.Event()
        self._gateways, self.answers = gateways, []
        threads = self.enter_context(ThreadPoolExecutor(len(gateways) * callers_each))
        for gateway in gateways * callers_each:
            self.callback(threads.submit(self._ask, gateway, model, caller).result)
        self.callback(self._stop.set)

    def _ask(self, gateway, model, caller):
        while not self._stop.is_set():
            response = gateway.chat(model, headers=bearer(caller))
            assert response.status_code == 200 and '"done":true' in response.text, response.text
            self.answers.append(gateway)

    def wait_for_more(self, answers=5):
        """From each gateway."""
        seen = len(self.answers)
        wait_for(
            lambda: min(Counter(self.answers[seen:])[gateway] for gateway in self._gateways) >= answers,
            "answers from every gateway",
            60,
        )
