"""The CA that sidecars get, and Valkey's password, on the real API server."""

import re

import pytest

from tests.lab.certificates import Authority
from tests.lab.processes import wait_for
from tests.operator.harness import secret
from tests.operator.replicas import Replicas
from tests.operator.test_cli import invoke


def injecting(pool, *flags):
    replicas = Replicas(pool, 1)
    replicas.operators[0].command.extend(flags)
    pool.callback(pool.kubectl, "delete", "mutatingwebhookconfiguration", replicas.name)
    return replicas.start()


def test_a_pod_carries_the_ca_of_the_moment_and_no_key(pool, tmp_path):
    ca, first, second = tmp_path / "ca.crt", Authority(), Authority()
    first.write(tmp_path / "tls.crt", tmp_path / "tls.key")
    ca.write_text(first.pem + (tmp_path / "tls.key").read_text())
    replicas = injecting(pool, f"--sidecar-ca-file={ca}")

    pod = replicas.admit()
    assert pod["metadata"]["annotations"] == {"corral.dev/ca": first.pem}
    [sidecar] = pod["spec"]["initContainers"]
    [item] = pod["spec"]["volumes"][0]["projected"]["sources"][1]["downwardAPI"]["items"]
    assert item["fieldRef"]["fieldPath"] == "metadata.annotations['corral.dev/ca']"
    assert f"--forward-ca={sidecar['volumeMounts'][0]['mountPath']}/{item['path']}" in sidecar["args"]
    assert f"--forward-to=https://corral.{pool.namespace}.svc:11434" in sidecar["args"]

    for content in (second.pem, second.pem[:100]):
        ca.write_text(content)
        copy = replicas.admit(**pod["spec"])
        assert (copy["metadata"]["annotations"], copy["spec"]) == ({"corral.dev/ca": second.pem}, pod["spec"])


def test_with_no_ca_the_pod_gets_https_and_the_name(pool):
    pod = injecting(pool, "--sidecar-tls", "--sidecar-tls-name=llm.example.com").admit()
    args = pod["spec"]["initContainers"][0]["args"]
    assert [arg for arg in args if arg.startswith("--forward")] == [
        f"--forward-to=https://corral.{pool.namespace}.svc:11434",
        "--forward-tls-name=llm.example.com",
    ]
    assert "annotations" not in pod["metadata"]


def test_the_valkey_password_is_made_once_and_restored(pool):
    def start():
        operator = pool.operator()
        operator.command.append("--valkey-secret=corral-valkey")
        return operator.start()

    def password():
        return wait_for(lambda: pool.secret_data("corral-valkey").get("password"), "the password")

    first = start()
    made = password()
    assert re.fullmatch(rb"[0-9a-f]{64}", made)
    first.stop()
    pool.synced(second := start())
    pool.kubectl("delete", "secret", "corral-valkey")
    assert password() == made

    pool.apply(secret("corral-valkey", None, password="hunter2/@"))
    wait_for(lambda: "it goes into a URL" in second.log(), "the complaint")
    assert (password(), "hunter2" in second.log()) == (b"hunter2/@", False)


@pytest.mark.parametrize(
    "flag",
    [
        "--sidecar-ca-file=no-such-file",
        f"--sidecar-ca-file={__file__}",
        "--sidecar-tls-name=https://a",
        "--valkey-secret=a/b",
        "--valkey-secret=corral-snapshot",
    ],
    ids=["absent", "not PEM", "URL", "path", "taken"],
)
def test_a_bad_flag_is_refused(flag):
    result = invoke("--sidecar-namespace=apps", "--sidecar-image=corral", flag)
    assert (result.exit_code, flag.partition("=")[0] in result.output) == (2, True)
