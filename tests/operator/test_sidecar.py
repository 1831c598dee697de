"""The webhook and the Lease, on the real API server."""

import base64
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from corral_operator.sidecar.certificates import issue
from tests.lab.kube import ApiServer
from tests.lab.processes import CommandError, wait_for
from tests.operator.harness import Pool, route
from tests.operator.replicas import Replicas

RESTRICTED = {
    "runAsNonRoot": True,
    "runAsUser": 1000,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


@pytest.fixture(scope="module")
def pair(apiserver, tmp_path_factory):
    apiserver.kubectl("create", "namespace", "injecting")
    with Pool(apiserver, "injecting", tmp_path_factory.mktemp("pair")) as pool:
        yield Replicas(pool, 2).start()
        for operator in pool.operators:
            assert "Traceback" not in operator.log(), operator.log()


def names(items):
    return [item["name"] for item in items]


@pytest.mark.parametrize("replica", [0, 1])
def test_each_replica_injects_and_a_second_time_changes_nothing(pair, replica):
    own = {"initContainers": [{"name": "setup", "image": "app"}], "imagePullSecrets": [{"name": "own"}]}
    spec = pair.admit(replica, **own)["spec"]
    sidecar, setup = spec["initContainers"]
    assert (sidecar["restartPolicy"], sidecar["image"], setup["name"]) == ("Always", "corral:test", "setup")
    assert "--forward-to=http://corral.injecting.svc:11434" in sidecar["args"]
    assert sidecar["resources"]["limits"] == {"memory": "128Mi"}
    assert names(spec["imagePullSecrets"]) == ["own", "registry"]
    token = spec["volumes"][0]["projected"]["sources"][0]["serviceAccountToken"]
    assert token["audience"] == "corral.dev/injecting"
    assert f"--token-file={sidecar['volumeMounts'][0]['mountPath']}/{token['path']}" in sidecar["args"]
    assert "volumeMounts" not in setup | spec["containers"][0]
    assert pair.admit(replica, **spec)["spec"] == spec


def test_the_sidecar_passes_the_restricted_level_with_no_help_from_the_pod(pair):
    pair.pool.kubectl("label", "namespace", "injecting", "pod-security.kubernetes.io/enforce=restricted")
    try:
        wait_for(lambda: not admits(pair), "the level to be enforced")
        spec = pair.admit(containers=[{"name": "app", "image": "app", "securityContext": RESTRICTED}])["spec"]
        assert names(spec["initContainers"]) == ["corral-sidecar"]
    finally:
        pair.pool.kubectl("label", "namespace", "injecting", "pod-security.kubernetes.io/enforce-")
        wait_for(lambda: admits(pair), "the level to be lifted")


def admits(replicas, replica=0):
    with suppress(CommandError):
        return "initContainers" in replicas.admit(replica)["spec"]
    return False


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hostNetwork": True}, "with hostNetwork"),
        ({"namespace": "default"}, "does not admit namespace default"),
        (
            {"containers": [{"name": "llm", "image": "x", "ports": [{"containerPort": 11434}]}]},
            "llm already uses port 11434",
        ),
        ({"initContainers": [{"name": "corral-sidecar", "image": "x"}]}, "container name corral-sidecar"),
        ({"volumes": [{"name": "corral-token", "emptyDir": {}}]}, "volume name corral-token"),
        (
            {
                "containers": [
                    {
                        "name": "app",
                        "image": "x",
                        "volumeMounts": [{"name": "corral-token", "mountPath": "/t"}],
                    }
                ]
            },
            "app mounts corral-token",
        ),
        ({"os": {"name": "windows"}}, "Linux only"),
    ],
)
def test_a_refusal_gives_its_reason(pair, change, reason):
    with pytest.raises(CommandError, match=f"denied the request: .*{reason}"):
        pair.admit(**change)


def test_the_snapshot_holds_the_clusters_keys(pair):
    workloads = wait_for(lambda: pair.pool.snapshot().workloads, "the keys")
    assert (workloads.audience, workloads.namespaces) == ("corral.dev/injecting", ("injecting",))
    assert workloads.issuer == "https://kubernetes.default.svc"
    assert json.loads(workloads.jwks) == json.loads(pair.pool.kubectl("get", "--raw", "/openid/v1/jwks"))


def test_a_wiped_bundle_is_restored(pair):
    before = pair.bundles()
    wipe = [{"op": "remove", "path": f"/webhooks/{number}/clientConfig/caBundle"} for number in (0, 1)]
    pair.pool.kubectl(
        "patch", "mutatingwebhookconfiguration", pair.name, "--type=json", "-p", json.dumps(wipe)
    )
    wait_for(lambda: pair.bundles() == before, "the caBundle")
    wait_for(lambda: admits(pair, 0) and admits(pair, 1), "admission")


def test_no_admission_fails_during_a_renewal(pair):
    def moves():
        return [each.log().count("serves the stored certificate") for each in pair.operators]

    def both_moved():
        for replica in (0, 1):
            assert "initContainers" in pair.admit(replica)["spec"]
        return all(now > then for now, then in zip(moves(), before, strict=True))

    before, first = moves(), pair.pool.secret_data("corral-webhook-tls")
    old = issue(["127.0.0.1", "corral-webhook.injecting.svc"], datetime.now(UTC) - timedelta(days=300))
    data = {name: base64.b64encode(value).decode() for name, value in old.files().items()}
    pair.pool.kubectl("patch", "secret", "corral-webhook-tls", "-p", json.dumps({"data": data}))
    wait_for(both_moved, "the new certificate", 60)
    renewed = pair.pool.secret_data("corral-webhook-tls")["ca.crt"]
    assert renewed not in (old.ca, first["ca.crt"])
    assert all(renewed in bundle and first["ca.crt"] in bundle for bundle in pair.bundles())

    # With the old CA gone, only the new certificate can pass.
    only = base64.b64encode(renewed).decode()
    drop = [{"op": "add", "path": f"/webhooks/{n}/clientConfig/caBundle", "value": only} for n in (0, 1)]
    pair.pool.kubectl(
        "patch", "mutatingwebhookconfiguration", pair.name, "--type=json", "-p", json.dumps(drop)
    )
    assert admits(pair, 0) and admits(pair, 1)
    assert pair.bundles() == [renewed, renewed]


def test_replicas_outlast_an_outage_and_then_one_takes_over(tmp_path):
    with ApiServer(tmp_path) as apiserver:
        apiserver.install_crds()
        with Pool(apiserver, "default", tmp_path) as pool:
            replicas = Replicas(pool, 2).start()
            known = wait_for(lambda: pool.snapshot().workloads, "the keys")
            pool.apply(route("first", "a"))
            pool.wait_status("modelroute", "first", bool)
            assert sorted(
                bool(each.metric("corral_operator_config_revision")) for each in pool.operators
            ) == [False, True]

            apiserver.stop()
            wait_for(lambda: not replicas.leaders(), "the holder to stand by")
            for operator in pool.operators:
                assert pool.http.get(f"{operator.admin_url}/readyz").is_success
            apiserver.start()
            wait_for(lambda: admits(replicas, 0) and admits(replicas, 1), "admission")
            (leader,) = wait_for(replicas.leaders, "a holder", 60)
            (standby,) = set(pool.operators) - {leader}

            # The next holder cannot read the cluster's keys.
            pool.kubectl("delete", "clusterrolebinding", "system:service-account-issuer-discovery")
            holder = pool.find("lease", "corral-operator")["spec"]["holderIdentity"]
            leader.stop(60)
            assert pool.find("lease", "corral-operator")["spec"].get("holderIdentity") != holder
            pool.apply(route("second", "b"))
            pool.wait_status("modelroute", "second", bool)
            standby.wait_for(
                lambda: (
                    "token keys; any known ones stay in use: GET /.well-known/openid-configuration: 403"
                    in standby.log()
                ),
                "the refusal",
            )
            assert (len(pool.snapshot().routes), pool.snapshot().workloads) == (2, known)
            for operator in pool.operators:
                assert "Traceback" not in operator.log(), operator.log()
