"""The notes on declared models never keep a snapshot from being stored."""

import base64
import random

from kubernetes.aio.client import ApiClient

from corral_operator.kube import Kube, load_credentials
from corral_operator.store import SnapshotStore
from corral_pool.snapshot import Agent, DeclaredModel, Endpoint, Key, ModelDetails, Route, Snapshot


def noise(size):
    """Text that takes about `size` bytes when it is compressed."""
    return base64.b64encode(random.Random(size).randbytes(size)).decode()


def snapshot(prompt_bytes, **fields):
    return Snapshot(
        endpoints=[Endpoint(name="e", models=[DeclaredModel(name="m:latest")])],
        routes=[Route(name="r", names=["r"], backends=[], agent=Agent(system_prompt=noise(prompt_bytes)))],
        model_details=[ModelDetails(name="m:latest", entry="{}", show=f'{{"license":"{noise(40_000)}"}}')],
        **fields,
    )


async def test_details_give_way_to_the_config_and_to_keys(pool):
    async with ApiClient(await load_credentials(pool.kubeconfig)) as api:
        store = SnapshotStore(Kube(api, pool.namespace), "corral-snapshot")

        async def write(wanted):
            refusal = (await store.write(await store.read(), wanted, [])).refusal
            stored = pool.snapshot()
            return refusal and refusal.reason, stored.revision, len(stored.model_details), len(stored.keys)

        assert await write(snapshot(1_020_000)) == await write(snapshot(1_020_000)) == (None, 1, 0, 0)
        assert await write(snapshot(980_000)) == (None, 2, 1, 0)
        keys = [Key(name="k", sha256=noise(39_000))]
        assert await write(snapshot(1_100_000, keys=keys)) == ("SnapshotTooLarge", 3, 0, 1)
