"""A pool on TLS, with its Valkey."""

from tests.cluster import manifests
from tests.cluster.client import Client
from tests.cluster.kube import PATIENCE
from tests.cluster.pool import LOCALHOST, chat
from tests.lab.certificates import Authority
from tests.lab.processes import wait_for


def test_gateways_join_valkey_and_a_sidecar_chats_over_tls(pool, request, tmp_path):
    namespace, authority = pool.namespace, Authority()
    pool.wait_for_metric(1, "corral_valkey_up")
    password = pool.read_secret("corral-valkey", "password").decode()
    commands = namespace.exec("deployment/corral-valkey", "cat", "/proc/1/cmdline")
    assert "valkey-server" in commands and password not in commands

    authority.write(tmp_path / "tls.crt", tmp_path / "tls.key", f"corral.{namespace.name}.svc")
    (tmp_path / "ca.crt").write_text(authority.pem)
    namespace.kubectl("create", "secret", "generic", "tls", f"--from-file={tmp_path}")
    pool.create("smol", "smol", parameters={"num_predict": 8})  # a chat has no options
    request.addfinalizer(lambda: namespace.helm("uninstall", "corral"))  # the webhook is cluster-wide
    namespace.install_chart({"tls": {"secretName": "tls"}, "sidecar": {"namespaces": [namespace.name]}})

    app = Client(namespace, "app", {"corral.dev/inject": namespace.name})
    app.wait_until_ready()
    with pool.applied(manifests.route("secure", "smol")):
        namespace.wait_for_condition("modelroute", "secure", "Programmed")
        wait_for(lambda: app.request(f"{LOCALHOST}/api/tags").ok, "the sidecar to be let in", PATIENCE)
        last = app.request(f"{LOCALHOST}/api/chat", chat("secure")).frames()[-1]
        pool.wait_for_usage(f"{namespace.name}/default", completion_tokens=last["eval_count"])
        assert app.request(f"{LOCALHOST}/v1/chat", {"model": "secure", "input": "Hello"}).json()["output"]
    assert pool.request("/api/version").status is None  # plain HTTP
    assert "Succeeded" in namespace.helm("test", "corral")
    pool.wait_for_metric(1, "corral_valkey_up")
