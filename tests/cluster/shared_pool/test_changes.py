"""Config and Pods change while clients go on calling."""

from corral_pool.sealing import Seal, new_seal_key
from corral_pool.snapshot import Snapshot
from tests.cluster import manifests
from tests.cluster.pool import chat

LONG = 80  # tokens: enough that a stream is still open when the servers are paused


def incarnations(pool):
    return {
        pod["metadata"]["uid"]: pod["status"]["containerStatuses"][0]["restartCount"]
        for pod in pool.pods("gateway")
    }


def assert_whole(stream):
    last = stream.replies[0].frames()[-1]
    assert (last.get("done"), last.get("eval_count")) == (True, LONG), last


def test_editing_a_route_changes_answers_with_no_restart_and_cuts_no_stream(pool):
    def prompt_tokens(model):
        """Tells the two models apart: only one has a system prompt."""
        return pool.request("/api/chat", chat(model, stream=False)).json()["prompt_eval_count"]

    def point_at(model):
        pool.namespace.apply(manifests.route("edited", model))
        pool.namespace.wait_for_condition("modelroute", "edited", "Programmed")

    pool.create("smol-pirate", "smol", system="You are a pirate.")
    before, after = prompt_tokens("smol"), prompt_tokens("smol-pirate")
    assert before != after
    gateways = incarnations(pool)
    with pool.applied(manifests.route("edited", "smol")):
        point_at("smol")
        assert prompt_tokens("edited") == before

        with pool.calling("/api/chat", chat("edited", LONG)) as stream:
            stream.wait_for_first_chunk()
            with pool.ollama.paused():
                point_at("smol-pirate")
                assert pool.total("corral_inflight_requests") == 1

        assert_whole(stream)
        assert [prompt_tokens("edited") for _ in range(4)] == [after] * 4
    assert incarnations(pool) == gateways


def test_forged_and_older_pushes_are_refused(pool):
    older = pool.read_secret("corral-snapshot", "snapshot")
    with pool.applied(manifests.route("newer", "smol")):
        pool.namespace.wait_for_condition("modelroute", "newer", "Programmed")
        forged = Seal(new_seal_key()).seal_snapshot(Snapshot(revision=2**40))
        revisions = pool.metric("corral_config_revision")

        def push(body):
            return [
                pool.client.request(f"{url}/config", body, method="PUT").status for url in pool.admin_urls()
            ]

        assert push(forged) == [403] * 3
        assert push(older) == [409] * 3
        assert pool.metric("corral_config_revision") == revisions
        assert "newer:latest" in pool.models()


def test_restarted_gateways_serve_while_the_operator_is_stopped(pool):
    old = incarnations(pool)
    with pool.operator_stopped():
        pool.namespace.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=gateway")
        pool.namespace.wait_for_rollout("statefulset/corral-sessions")
        pool.namespace.wait_for_rollout("deployment/corral")
        pool.wait_for_service()

        assert not old.keys() & incarnations(pool).keys()
        assert pool.request("/api/chat", chat()).frames()[-1]["done"]
        assert pool.request("/api/chat", chat(), key=None).status == 401


def test_a_rollout_fails_no_request_and_cuts_no_stream(pool):
    old, pods = incarnations(pool), pool.pods("gateway")
    with (
        pool.calling("/api/tags", repeat=True) as load,
        pool.calling("/api/chat", chat(tokens=LONG)) as stream,
    ):
        load.wait_for_replies(1)
        stream.wait_for_first_chunk()
        with pool.ollama.paused():
            assert pool.total("corral_inflight_requests") >= 1
            pool.namespace.kubectl("rollout", "restart", "deployment/corral", "statefulset/corral-sessions")
            pool.namespace.wait_for_rollout("statefulset/corral-sessions")
            pool.namespace.wait_for_rollout("deployment/corral")
            pool.wait_until_closed(pods)
        load.wait_for_replies(21)

    assert not old.keys() & incarnations(pool).keys()
    assert_whole(stream)
    assert [reply for reply in load.replies if not reply.ok or b"chat:latest" not in reply.body] == []
