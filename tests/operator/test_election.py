"""The Lease of an operator that has no webhook."""

from datetime import UTC, datetime

import pytest

from corral_operator.election import unelected_pods


def test_a_restart_takes_its_own_lease_and_a_stop_hands_it_over(pool):
    def lease():
        return pool.find("lease", "corral-operator")["spec"]

    (first,) = pool.start(gateways=0)
    held = lease()
    first.kill()
    pool.synced(first.start())
    assert first.metric("corral_operator_leader") == 1
    assert (lease()["holderIdentity"], lease()["leaseTransitions"]) == (held["holderIdentity"], 0)

    pool.synced(second := pool.operator().start())
    assert second.metric("corral_operator_leader") == 0
    first.stop(60)
    assert lease().get("holderIdentity") != held["holderIdentity"]
    second.wait_for(lambda: second.metric("corral_operator_leader"), "the handover")


@pytest.mark.parametrize(
    ("args", "phase", "metadata", "awaited"),
    [
        ([], "Pending", {}, True),
        ([], "Running", {"deletionTimestamp": "2030-01-01T00:00:30Z"}, True),
        ([], "Running", {"deletionTimestamp": "2029-12-31T23:59:59Z"}, False),
        ([], "Failed", {}, False),
        (["--leader-elect"], "Running", {}, False),
    ],
)
def test_a_pod_without_the_lease_is_awaited_while_it_may_run(args, phase, metadata, awaited):
    pod = {
        "metadata": {"name": "a", **metadata},
        "spec": {"containers": [{"args": args}]},
        "status": {"phase": phase},
    }
    assert unelected_pods([pod], datetime(2030, 1, 1, tzinfo=UTC)) == ["a"] * awaited
