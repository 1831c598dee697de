"""How often the rotator reads the validating webhook's configuration, on a clock that the test moves."""

from types import SimpleNamespace

from corral_operator.sidecar import cert_rotator
from corral_operator.sidecar.cert_rotator import CertRotator


class FakeKube:
    def __init__(self):
        self.secret, self.validating_reads = None, 0
        self.configurations = {
            kind: {"kind": kind, "metadata": {"resourceVersion": "1"}, "webhooks": [{"clientConfig": {}}]}
            for kind in ("mutating", "validating")
        }

    async def get(self, kind, name):
        return self.secret

    async def save(self, kind, manifest):
        self.secret = manifest

    async def request(self, method, path, body=None):
        self.validating_reads += method == "GET" and "validating" in path
        return self.configurations["validating" if "validating" in path else "mutating"]


async def test_the_validating_bundle_is_checked_on_a_change_and_every_ten_seconds(monkeypatch):
    kube, clock = FakeKube(), SimpleNamespace(now=100)
    monkeypatch.setattr(cert_rotator, "time", SimpleNamespace(monotonic=lambda: clock.now))
    rotator = CertRotator(kube, SimpleNamespace(pool="llm", webhook_configuration="corral-llm"))
    client = kube.configurations["validating"]["webhooks"][0]["clientConfig"]

    async def reads_within(seconds):
        before = kube.validating_reads
        for _ in range(seconds):
            clock.now += 1
            await rotator._check()
        return kube.validating_reads - before

    assert await reads_within(10) == 1
    bundle = client.pop("caBundle")
    assert (await reads_within(1), client["caBundle"]) == (1, bundle)
    kube.configurations["mutating"]["metadata"]["resourceVersion"] = "2"
    assert await reads_within(1) == 1
    kube.secret = None  # so a new certificate is issued
    assert await reads_within(1) == 1
    assert client["caBundle"] != bundle
