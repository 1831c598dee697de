"""Manifests, and a real gateway that serves them from a file."""

import json

import httpx
import yaml

from corral_pool.sealing import CHALLENGE_HEADER, Seal, new_seal_key
from corral_pool.snapshot import Snapshot
from tests.lab.corral import Gateway
from tests.lab.processes import wait_for

HELLO = [{"role": "user", "content": "Hello"}]


def _resource(kind, name, spec, labels=None):
    metadata = {"name": name} | ({"labels": labels} if labels else {})
    return {"apiVersion": "corral.dev/v1alpha1", "kind": kind, "metadata": metadata, "spec": spec}


def _endpoint(name, spec, labels=None):
    """An Ollama has one slot unless the test says otherwise. With `parallel=None`, the gateway learns it."""
    if spec.get("protocol") != "OpenAI":
        spec = {"parallel": 1} | spec
    given = {field: value for field, value in spec.items() if value is not None}
    return _resource("OllamaEndpoint", name, given, labels)


def endpoint(name, server, labels=None, **spec):
    return _endpoint(name, {"url": getattr(server, "url", server), **spec}, labels)


def pods(name, *servers, **spec):
    """The manifests of an endpoint whose Service has these servers as its Pods."""
    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}}
    slices = [
        {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": f"{name}-{server.port}", "labels": {"kubernetes.io/service-name": name}},
            "addressType": "IPv4",
            "ports": [{"port": server.port}],
            "endpoints": [
                {"addresses": ["127.0.0.1"], "targetRef": {"kind": "Pod", "name": f"p{server.port}"}}
            ],
        }
        for server in servers
    ]
    own = _endpoint(name, {"service": {"name": name}, **spec})
    return [own, service | {"spec": {"ports": [{"port": 11434}]}}, *slices]


def route(name, *backends, **spec):
    backends = [{"model": backend} if isinstance(backend, str) else backend for backend in backends]
    return _resource("ModelRoute", name, {"backends": backends, **spec})


def secret(name, use, **data):
    metadata = {"name": name, "labels": {"corral.dev/secret": use}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data}


def key(name, **fields):
    """Its key is `key_of(name)`."""
    return secret(name, "api-key", key=key_of(name), **fields)


def key_of(name):
    return f"{name}-0123456789abcdef"


def bearer(name):
    return {"Authorization": f"Bearer {key_of(name)}"}


def lines(response):
    return [json.loads(line) for line in response.text.splitlines()]


def served_by(response):
    """The name of the endpoint."""
    return response.headers["x-corral-endpoint"].partition("/")[0]


class Pool(Gateway):
    def __init__(self, workdir, manifests, *args, sessions=False, usage=False, **options):
        """With no database unless `sessions`, `usage` or a flag asks for one, as opening it is slow."""
        if not (sessions or {"--database", "--session-ttl", "--sessions-url"} & set(args)):
            args = (*args, "--no-sessions", *([] if usage else ["--no-usage"]))
        workdir.mkdir(parents=True, exist_ok=True)
        self.file = workdir / "pool.yaml"
        self.file.write_text(yaml.safe_dump_all(manifests))
        super().__init__(workdir, "-f", self.file, *args, **options)
        self.http = _client(self.url)

    def __exit__(self, *_):
        self.http.close()
        self.kill()
        assert "Traceback" not in self.log(), self.log()

    def change(self, *manifests):
        revision = self.metric("corral_config_revision")
        self.file.write_text(yaml.safe_dump_all(manifests))
        wait_for(lambda: self.metric("corral_config_revision") > revision, "the reload")

    def chat(self, model="m", path="/api/chat", headers=None, **fields):
        return self.http.post(path, json={"model": model, "messages": HELLO, **fields}, headers=headers)

    def stream(self, model="m", path="/api/chat", headers=None, **fields):
        body = {"model": model, "messages": HELLO, "stream": True, **fields}
        return self.http.stream("POST", path, json=body, headers=headers)

    def wait_until_up(self, name, up=True):
        wait_for(
            lambda: self.metric("corral_endpoint_up", ollama_endpoint=name) == up, f"{name} to be up: {up}"
        )


class PushedPool(Pool):
    """A gateway under an operator, whose part the test plays."""

    def __init__(self, workdir):
        workdir.mkdir(parents=True, exist_ok=True)
        (workdir / "seal-key").write_bytes(seal_key := new_seal_key())
        self.seal, self.revision = Seal(seal_key), 0
        Gateway.__init__(
            self, workdir, "--seal-key-file", "seal-key", "--allow-anonymous", "--no-sessions", "--no-usage"
        )
        self.http = _client(self.url)

    def push(self, *endpoints, **fields):
        self.revision += 1
        sealed = self.seal.seal_snapshot(Snapshot(revision=self.revision, endpoints=endpoints, **fields))
        self.http.put(f"{self.admin_url}/config", content=sealed).raise_for_status()

    def report(self, **query):
        challenge = self.seal.new_challenge()
        reply = self.http.get(f"{self.admin_url}/status", params=query, headers={CHALLENGE_HEADER: challenge})
        return self.seal.open_report(reply.raise_for_status().content, challenge)

    def wait_for_health(self, *healths):
        wait_for(lambda: tuple(s.health for s in self.report().servers) == healths, f"servers {healths}")

    def wait_for_queue(self, length):
        wait_for(lambda: self.metric("corral_queue_depth") == length, f"{length} to wait")


def _client(url):
    limits = httpx.Limits(max_connections=None)
    return httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60, limits=limits)
