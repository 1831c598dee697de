"""The routes that change the servers' model stores. None reads a body before it knows the caller may."""

from fastapi import APIRouter, Depends, Response

from corral_gateway import limits
from corral_gateway.config.settings import Settings
from corral_gateway.errors import Refusal
from corral_gateway.injected import TheClient
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.management.manager import Manager, no_uploads
from corral_gateway.wire.body import read_fields


async def _admin_only(client: TheClient) -> None:
    if not client.caller.admin:
        raise Refusal(403, "changing the pool's models needs an admin key")


def management_routes(inventory: Inventory, settings: Settings) -> APIRouter:
    router = APIRouter(dependencies=[Depends(_admin_only)])
    manager = Manager(inventory)

    @router.post("/api/pull")
    async def pull(client: TheClient) -> Response:
        return await manager.pull(client, read_fields(await client.read_body(limits.MIB)))

    @router.post("/api/create")
    async def create(client: TheClient) -> Response:
        return await manager.create(client, read_fields(await client.read_body(settings.max_body_bytes)))

    @router.post("/api/copy")
    async def copy(client: TheClient) -> Response:
        return await manager.copy(client, read_fields(await client.read_body(limits.MIB)))

    @router.delete("/api/delete")
    async def delete(client: TheClient) -> Response:
        if not settings.allow_delete:
            raise Refusal(403, "this would delete the model on every server; see --allow-delete")
        return await manager.delete(client, read_fields(await client.read_body(limits.MIB)))

    @router.api_route("/api/blobs/{digest}", methods=["HEAD", "POST"])
    async def blob() -> Response:
        raise no_uploads()

    @router.post("/api/push")
    async def push() -> Response:
        raise Refusal(501, "the gateway does not push: each server signs with its own key, so push from one")

    return router
