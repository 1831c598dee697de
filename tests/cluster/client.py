"""HTTP from inside a Pod, so that requests take the way a user's do: DNS, the Service, kube-proxy."""

import base64
import io
import json
import secrets
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.cluster import manifests
from tests.cluster.kube import PATIENCE
from tests.lab.processes import CommandError, wait_for

_PROGRAM = Path(__file__).with_name("in_pod.py").read_text()


@dataclass
class Reply:
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)  # names in lower case
    chunks: list[bytes] = field(default_factory=list)
    error: str | None = None  # why the connection failed, or the body was cut

    @property
    def ok(self):
        return self.status == 200 and self.error is None

    @property
    def body(self):
        return b"".join(self.chunks)

    def json(self):
        assert self.ok, self
        return json.loads(self.body)

    def frames(self):
        """The objects of an Ollama stream."""
        assert self.ok, self
        return [json.loads(line) for line in self.body.splitlines()]


class Call:
    """A request under way. `replies` has those that have ended, and has them all once its block ends."""

    def __init__(self, output):
        self.replies = []
        self._current = Reply()
        self._output = output

    def wait_for_first_chunk(self):
        """Returns the reply that has begun."""
        while not self._current.chunks:
            assert self.read(), f"no stream began: {self.replies}"
        return self._current

    def wait_for_replies(self, count):
        while len(self.replies) < count:
            assert self.read(), f"the client ended after {self.replies}"

    def read(self):
        """Takes in the next thing that happened. False once the client has ended."""
        line = self._output.readline()
        match json.loads(line or "null"):
            case {"status": status, "headers": headers}:
                self._current = Reply(status, headers)
            case {"chunk": chunk}:
                self._current.chunks.append(base64.b64decode(chunk))
            case {"error": error}:
                self._current.error = error
                self.replies.append(self._current)
                self._current = Reply()
        return bool(line)


class Client:
    """Creates the Pod, and does not wait."""

    def __init__(self, namespace, name="client", labels=None):
        self.namespace = namespace
        self.name = name
        container = {"name": "client", "image": namespace.cluster.target.image}
        spec = manifests.restricted_pod_spec({**container, "command": ["sleep", "infinity"]})

        def created():
            try:
                namespace.apply(manifests.manifest("v1", "Pod", name, labels, spec=spec))
            except CommandError as error:
                # kube-proxy learns of the webhook's ready Pods a moment after Helm does.
                if "failed calling webhook" in str(error) and "connection refused" in str(error):
                    return False
                raise
            return True

        wait_for(created, "the webhook's Service", PATIENCE)

    def wait_until_ready(self):
        self.namespace.wait("condition=Ready", f"pod/{self.name}")

    def request(self, url, body=None, **options):
        """One whole request. The options are those of `calling`."""
        with self.calling(url, body, **options) as call:
            pass
        [reply] = call.replies
        return reply

    @contextmanager
    def calling(self, url, body=None, *, method=None, key=None, headers=None, repeat=False, timeout=PATIENCE):
        """Runs a request while the block does; with `repeat`, again and again. `body` is bytes or JSON."""
        request = _describe(url, body, method, key, headers, 0.05 if repeat else None, timeout)
        command = self.namespace.command("exec", "--stdin", self.name, "--", "python", "-c", _PROGRAM)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as kubectl:
            try:
                print(request, file=kubectl.stdin, flush=True)
                call = Call(kubectl.stdout)
                yield call
                kubectl.stdin.close()
                while call.read():
                    pass
            except BaseException:
                kubectl.kill()
                raise
        assert kubectl.returncode == 0, "kubectl exec failed"


class DetachedCall:
    """A request, or with `pause` one after another, that goes on in the Pod with no help from kubectl."""

    def __init__(self, client, url, body=None, *, key=None, pause=None):
        self._client = client
        self._file = f"/tmp/{secrets.token_hex(4)}"
        script = """{
          (printf '%s\\n' "$1"; until [ -e "$0.stop" ]; do sleep 0.5; done) |
            (python -c "$2"; touch "$0.done")
        } >"$0" 2>&1 </dev/null &"""
        self._shell(script, _describe(url, body, None, key, None, pause, 3 * PATIENCE), _PROGRAM)

    def wait_for_first_chunk(self):
        self._shell("""until grep -qsE '^."(chunk|error)"' "$0"; do sleep 0.05; done""")

    def so_far(self):
        """The replies that have ended."""
        call = Call(io.StringIO(self._shell('cat "$0"').rpartition("\n")[0]))
        while call.read():
            pass
        return call.replies

    def stop(self):
        self._shell('touch "$0.stop"')

    def finish(self):
        self.stop()
        wait_for(lambda: self._shell('ls "$0.done" 2>/dev/null || true'), "the client to end", PATIENCE)
        return self.so_far()

    def _shell(self, script, *arguments):
        return self._client.namespace.exec(self._client.name, "sh", "-c", script, self._file, *arguments)


def _describe(url, body, method, key, headers, pause, timeout):
    content = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    request = {
        "url": url,
        "method": method or ("GET" if body is None else "POST"),
        "headers": {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})},
        "body": base64.b64encode(content).decode(),
        "pause": pause,
        "timeout": timeout,
    }
    return json.dumps(request)
