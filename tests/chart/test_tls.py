"""With `tls.secretName`, everything that calls a gateway follows."""

import pytest

from tests.chart.test_render import gateway_settings, operator_settings, pod, render

CALLERS = {
    "sidecar": {"namespaces": ["apps"]},
    "ingress": {"enabled": True, "hosts": ["llm.example"]},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "edge"}]},
}
NGINX = "nginx.ingress.kubernetes.io/"


@pytest.fixture(scope="module")
def private():
    return render({**CALLERS, "tls": {"secretName": "tls"}})


def source(spec, path):
    """The Secret and the entry behind a path in the container."""
    folder, _, entry = str(path).rpartition("/")
    [mount] = [mount for mount in spec["containers"][0]["volumeMounts"] if mount["mountPath"] == folder]
    assert "subPath" not in mount  # it would never see a renewal
    [volume] = [volume for volume in spec["volumes"] if volume["name"] == mount["name"]]
    return volume["secret"]["secretName"], entry


def test_gateways_serve_tls_and_verify_the_one_with_the_chats(private, monkeypatch):
    for workload in ("corral", "corral-sessions"):
        given, spec = gateway_settings(private, monkeypatch, workload), pod(private, workload)["spec"]
        assert source(spec, given["tls_cert"]) == ("tls", "tls.crt")
        assert source(spec, given["tls_key"]) == ("tls", "tls.key")
    assert (given["forward_ca"], given["forward_tls_name"]) == (None, None)
    given = gateway_settings(private, monkeypatch)
    assert given["sessions_url"] == "https://corral-sessions:2330"
    assert given["forward_tls_name"] == "corral.llm.svc"
    assert source(pod(private, "corral")["spec"], given["forward_ca"]) == ("tls", "ca.crt")


def test_the_operator_and_the_test_mount_only_the_ca(private):
    operator = pod(private, "corral-operator")["spec"]
    assert source(operator, operator_settings(private)["sidecar_ca_file"]) == ("tls", "ca.crt")
    for spec in (operator, private["Pod", "corral-test"]["spec"]):
        assert spec["volumes"][-1]["secret"]["items"] == [{"key": "ca.crt", "path": "ca.crt"}]


def test_proxies_verify_the_gateways(private):
    annotations = private["Ingress", "corral"]["metadata"]["annotations"]
    names = ("backend-protocol", "proxy-ssl-verify", "proxy-ssl-secret", "proxy-ssl-name")
    assert [annotations[NGINX + name] for name in names] == ["HTTPS", "on", "llm/tls", "corral.llm.svc"]
    assert private["BackendTLSPolicy", "corral"]["spec"]["validation"] == {
        "hostname": "corral.llm.svc",
        "caCertificateRefs": [{"group": "", "kind": "Secret", "name": "tls"}],
    }
    route = {**CALLERS["httpRoute"], "caConfigMap": "roots"}
    policy = render({"httpRoute": route, "tls": {"secretName": "tls"}})["BackendTLSPolicy", "corral"]
    [reference] = policy["spec"]["validation"]["caCertificateRefs"]
    assert (reference["kind"], reference["name"]) == ("ConfigMap", "roots")


def test_a_public_certificate_needs_no_ca(monkeypatch):
    tls = {"secretName": "tls", "privateCA": False, "serverName": "llm.example"}
    objects = render({**CALLERS, "tls": tls})
    assert "ca.crt" not in str(objects)
    assert gateway_settings(objects, monkeypatch)["forward_tls_name"] == "llm.example"
    given = operator_settings(objects)
    assert (given["sidecar_tls"], given["sidecar_tls_name"]) == (True, "llm.example")
    validation = objects["BackendTLSPolicy", "corral"]["spec"]["validation"]
    assert validation == {"hostname": "llm.example", "wellKnownCACertificates": "System"}


def test_flags_that_would_be_refused_are_left_out():
    objects = render({"tls": {"secretName": "tls"}, "sessions": {"enabled": False}})
    assert "--forward" not in str(objects)
    plain = render({"sessions": {"enabled": False}})
    assert pod(objects, "corral-operator") == pod(plain, "corral-operator")
