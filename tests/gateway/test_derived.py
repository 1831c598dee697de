"""Removing the `corral-derived/` models that earlier releases left on servers."""

import json
from itertools import pairwise

import httpx
import pytest
from aiohttp import web

from corral_gateway.inventory import derived, entries
from corral_gateway.inventory.servers import LiveServer
from corral_pool.snapshot import Endpoint, Server
from tests.gateway.pools import endpoint, secret
from tests.lab.ollama import Ollama
from tests.lab.processes import wait_for

DIGEST = "0123456789ab" + 52 * "c"
LEFT, OTHER = (f"corral-derived/{DIGEST[:12]}:{20 * digit}" for digit in "12")
NOT_OURS = ["corral-derived/mine:latest", LEFT + "0", LEFT[:-1] + "g", f"example.com/{LEFT}", f"my-{LEFT}"]


def with_delete(fake, *models, status=200, **fields):
    """A fake whose `deletes` has the name of each call to delete, and whose `rounds` counts /api/ps."""

    async def answer(request):
        server.rounds += request.path == "/api/ps"
        if request.path != "/api/delete":
            return None
        server.deletes.append(name := (await request.json())["model"])
        if status == 200:
            server.models.remove(name)
        return web.Response(status=status)

    server = fake(models=["m:latest", *models], digests={"m:latest": DIGEST}, intercept=answer, **fields)
    server.deletes, server.rounds = [], 0
    return server


def two_more_rounds(server):
    rounds = server.rounds
    wait_for(lambda: server.rounds > rounds + 1, "two probes")


def names(pool, path):
    return {entry["name"] for entry in pool.http.get(path).json()["models"]}


@pytest.mark.slow
def test_only_our_own_are_deleted_and_not_while_they_are_loaded(fake, serve):
    server = with_delete(fake, LEFT, OTHER, *NOT_OURS, loaded=[OTHER])
    pool = serve(endpoint("a", server))
    wait_for(lambda: server.deletes, "the delete")
    two_more_rounds(server)
    assert server.deletes == [LEFT]
    assert names(pool, "/api/tags") == {"m:latest", *NOT_OURS}
    assert names(pool, "/api/ps") == {"m:latest"}
    server.loaded = []
    wait_for(lambda: server.deletes == [LEFT, OTHER], "the second delete")


def test_none_is_deleted_where_the_gateway_has_no_credential_or_cannot_manage_models(fake, serve):
    theirs, remote, ours = (with_delete(fake, LEFT) for _ in range(3))
    serve(
        endpoint("theirs", theirs, auth={"forwardClient": True}),
        endpoint("remote", remote, protocol="OpenAI"),
        endpoint("ours", ours, auth={"forwardClient": True, "secretRef": {"name": "token"}}),
        secret("token", "upstream", token="0123456789abcdef"),
    )
    wait_for(lambda: ours.deletes, "the delete")
    two_more_rounds(theirs)
    assert (theirs.deletes, remote.deletes) == ([], [])


@pytest.mark.parametrize(("status", "pauses"), [(500, [30, 60, 120]), (404, [])])
async def test_a_failed_delete_is_tried_ever_more_rarely(fake, status, pauses):
    server = with_delete(fake, LEFT, status=status)
    leftovers = derived.Leftovers(LiveServer(Endpoint(name="a"), Server(name="a", url=server.url)))
    leftovers.stored, tries = {LEFT}, []
    for second in range(240):
        if due := leftovers.due([], second):
            await leftovers.delete(due, second)
            tries.append(second)
    assert [later - earlier for earlier, later in pairwise(tries)] == pauses
    assert len(server.deletes) == len(tries) > 0


def test_a_loaded_one_takes_room_even_when_its_base_is_gone():
    running = entries.by_name([{"name": LEFT, "context_length": 512}])
    stored = entries.stored_models(entries.by_name([{"name": "m", "digest": DIGEST}, {"name": LEFT}]), {})
    assert entries.loaded_models(running, stored).keys() == stored.keys()
    assert entries.loaded_models(running, {}) == {LEFT: {"name": LEFT, "context_length": 512}}


def test_the_weights_of_a_deleted_model_leave_the_disk(tmp_path, serve):
    with (
        Ollama(tmp_path, models=["smol", "minilm"]) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as direct,
    ):
        manifest = json.loads((server.store / "manifests/registry.ollama.ai/library/smol/latest").read_text())
        layer = max(manifest["layers"], key=lambda layer: layer["size"])
        weights = server.store / "blobs" / layer["digest"].replace(":", "-")
        recipe = {"model": LEFT, "from": "smol", "parameters": {"num_ctx": 512}, "stream": False}
        direct.post("/api/create", json=recipe).raise_for_status()
        direct.request("DELETE", "/api/delete", json={"model": "smol"}).raise_for_status()
        assert weights.exists()

        pool = serve(endpoint("a", server))
        wait_for(lambda: not weights.exists(), "the weights to go")
        assert [entry["name"] for entry in direct.get("/api/tags").json()["models"]] == ["minilm:latest"]
        assert pool.http.post("/api/embed", json={"model": "minilm", "input": "Hello"}).is_success
