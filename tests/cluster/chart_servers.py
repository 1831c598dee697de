"""A pool whose Ollama servers the chart brings, and ways to load and to disturb it."""

import subprocess
from contextlib import contextmanager
from itertools import groupby

from corral_operator.store import stored_snapshot
from tests.cluster.client import Client, DetachedCall
from tests.cluster.kube import PATIENCE, image_values
from tests.cluster.pool import Pool, chat
from tests.lab.processes import wait_for

NAME = "corral-ollama"
DOWN_AFTER = 10
LONG = 100  # tokens: enough that a stream is nearly always still open when its model is paused
# The brackets keep the script from matching itself.
_SIGNAL_RUNNERS = """
for file in $(grep -ls '[s]ha256-' /proc/[0-9]*/cmdline); do kill -$0 $(echo $file | cut -d / -f 3); done
"""


def assert_whole(replies):
    assert replies
    assert [reply for reply in replies if not (reply.ok and reply.frames()[-1].get("done"))] == []


class ChartServers(Pool):
    """One `helm install`, for 0 to 2 servers with one slot each, which pull from the test's registry."""

    def __init__(self, namespace, registry):
        self.namespace, self.registry = namespace, registry
        self.model = registry.name("smol-q8")
        self._values = {
            "enabled": True,
            "image": image_values(namespace.cluster.target.ollama_image),
            "models": [{"name": self.model, "insecure": True}],
            "parallel": 1,
            "scale": {"min": 0, "max": 2, "downAfter": f"{DOWN_AFTER}s"},
            "storage": {"size": "1Gi"},
            "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}},
        }
        self.client = Client(namespace)
        self.install()
        self.key = self.read_secret("corral-default-key", "key").decode()
        self.client.wait_until_ready()

    def install(self, **changes):
        """Installs or upgrades the chart. The changes to `ollama` add up."""
        self._values |= changes
        self.namespace.install_chart({"ollama": self._values})

    def replicas(self):
        return self.namespace.get("statefulset", NAME)["spec"]["replicas"]

    def wait_for_replicas(self, count):
        self.namespace.wait(f"jsonpath={{.spec.replicas}}={count}", f"statefulset/{NAME}")

    def wait_for_pods(self, count):
        """Waits until just so many Pods exist, all of them Ready and up to date."""
        self.wait_for_replicas(count)
        self.namespace.wait(f"jsonpath={{.status.replicas}}={count}", f"statefulset/{NAME}")
        self.namespace.wait_for_rollout(f"statefulset/{NAME}")

    def uids(self):
        return {pod["metadata"]["uid"] for pod in self.pods("ollama")}

    def draining(self):
        """The servers that the operator has told the gateways to drain."""
        [endpoint] = stored_snapshot(self.namespace.get("secret", "corral-snapshot")).endpoints
        return [server.name for server in endpoint.servers if server.drain]

    @contextmanager
    def recording_replicas(self):
        """Yields a list that, once the block has ended, has each value that the replicas took."""
        view = r'--output=jsonpath={.spec.replicas}{"\n"}'
        command = self.namespace.command("get", f"statefulset/{NAME}", "--watch", view)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watch:
            try:
                first, counts = watch.stdout.readline(), []
                yield counts
            finally:
                watch.terminate()
            counts += [int(line) for line, _ in groupby([first, *watch.stdout])]

    def client_gateways(self):
        return [p for p in self.pods("gateway") if p["metadata"]["labels"]["corral.dev/serves"] == "clients"]

    @contextmanager
    def load(self, url):
        """One short chat after another, of which none may fail."""
        calls = DetachedCall(self.client, f"{url}/api/chat", chat(self.model, 2), key=self.key, pause=0.5)
        try:
            yield calls
        finally:
            calls.stop()
        assert_whole(calls.finish())

    def wait_for_answer(self, calls):
        """Waits for a call that began after now, and returns the last reply."""
        count = len(calls.so_far()) + 2
        return wait_for(lambda: calls.so_far()[count - 1 :], "an answer", PATIENCE)[-1]


class HeldStream:
    """A chat that keeps its server's slot for as long as a test likes, at no cost in CPU."""

    def __init__(self, servers, url, pod):
        self._servers, self._url, self._pod = servers, url, pod
        self._call = self._start()

    def hold(self):
        """Waits for the stream to begin, and pauses its model. One that had ended is replaced."""
        while True:
            self._call.wait_for_first_chunk()
            self._signal("STOP")
            if not self._call.so_far():
                return
            self.finish()
            self._call = self._start()

    def finish(self):
        self._signal("CONT")
        [reply] = self._call.finish()
        assert_whole([reply])
        assert reply.headers["x-corral-endpoint"] == f"{NAME}/{self._pod}"

    def _start(self):
        servers = self._servers
        return DetachedCall(
            servers.client, f"{self._url}/api/chat", chat(servers.model, LONG), key=servers.key
        )

    def _signal(self, name):
        self._servers.namespace.exec(self._pod, "sh", "-c", _SIGNAL_RUNNERS, name)
