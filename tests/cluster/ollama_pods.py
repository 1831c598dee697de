"""Real Ollama servers in Pods behind a Service, and ways to make them fail."""

from contextlib import contextmanager

from tests.cluster import manifests

PORT = 11434
# The container outlives its server, so that a test decides when a killed one comes back.
_SUPERVISOR = """
while true; do
  if [ ! -e /tmp/killed ]; then ollama serve & echo $! >/tmp/pid; wait; fi
  sleep 0.2
done
"""
_RUNNERS = "$(cat /proc/$(cat /tmp/pid)/task/*/children)"


class OllamaPods:
    """Creates them, and does not wait. They hold the models in `images.MODELS`."""

    def __init__(self, namespace, name="ollama", replicas=2):
        self.namespace = namespace
        self.name = name
        self.pods = [f"{name}-{number}" for number in range(replicas)]
        labels = {"app": name}
        container = {
            "name": "ollama",
            "image": namespace.cluster.target.ollama_image,
            "command": ["sh", "-c", _SUPERVISOR],
            "readinessProbe": {"httpGet": {"port": PORT}, "periodSeconds": 2, "timeoutSeconds": 5},
        }
        spec = {
            "replicas": replicas,
            "serviceName": name,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": manifests.restricted_pod_spec(container)},
        }
        namespace.apply(
            manifests.manifest("apps/v1", "StatefulSet", name, spec=spec),
            manifests.service(name, labels, PORT),
        )

    def wait_until_ready(self):
        self.namespace.wait_for_rollout(f"statefulset/{self.name}")

    def url(self, pod):
        return f"http://{self.namespace.get('pod', pod)['status']['podIP']}:{PORT}"

    @contextmanager
    def killed(self, pod):
        """SIGKILL for one server and its runners. It starts again when the block ends."""
        self._shell(pod, f"touch /tmp/killed; kill -KILL $(cat /tmp/pid) {_RUNNERS}")
        try:
            yield
        finally:
            self._shell(pod, "rm /tmp/killed")

    @contextmanager
    def paused(self):
        """Holds every open stream where it is. The servers still answer probes."""
        try:
            self._signal_runners("STOP")
            yield
        finally:
            self._signal_runners("CONT")

    def delete_at_once(self, pod):
        """With no grace period. Its streams are held first, so that none ends in the meantime."""
        self._signal_runners("STOP", [pod])
        self.namespace.kubectl("delete", "pod", pod, "--grace-period=0", "--force")

    def _signal_runners(self, name, pods=None):
        for pod in pods or self.pods:
            self._shell(pod, f"for runner in {_RUNNERS}; do kill -{name} $runner; done")

    def _shell(self, pod, script):
        self.namespace.exec(pod, "sh", "-c", script)
