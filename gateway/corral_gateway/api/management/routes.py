"""The routes that change the servers' model stores. Only a pull's body is read if the caller is no admin."""

from fastapi import APIRouter, Depends, Response

from corral_gateway import limits
from corral_gateway.api.dependencies import Exchange
from corral_gateway.api.management.blobs import Upload
from corral_gateway.api.management.manager import ModelManager, admin_needed
from corral_gateway.config.settings import Settings
from corral_gateway.errors import GatewayError
from corral_gateway.inference.offload import offload
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.wire.body import read_fields


async def _admin_only(exchange: Exchange) -> None:
    if not exchange.caller.admin:
        raise admin_needed()


def management_routes(inventory: Inventory, settings: Settings) -> APIRouter:
    router = APIRouter()
    admins = [Depends(_admin_only)]
    manager = ModelManager(inventory)

    @router.post("/api/pull")
    async def pull(exchange: Exchange) -> Response:
        return await manager.pull(exchange, read_fields(await exchange.read_body(limits.MIB)))

    @router.post("/api/create", dependencies=admins)
    async def create(exchange: Exchange) -> Response:
        body = await exchange.read_body(settings.max_body_bytes)
        return await manager.create(exchange, await offload(len(body), read_fields, body))

    @router.post("/api/copy", dependencies=admins)
    async def copy(exchange: Exchange) -> Response:
        return await manager.copy(exchange, read_fields(await exchange.read_body(limits.MIB)))

    @router.delete("/api/delete", dependencies=admins)
    async def delete(exchange: Exchange) -> Response:
        if not settings.allow_delete:
            raise GatewayError(403, "this would delete the model on every server; see --allow-delete")
        return await manager.delete(exchange, read_fields(await exchange.read_body(limits.MIB)))

    @router.head("/api/blobs/{digest}", dependencies=admins)
    async def has_blob(exchange: Exchange, digest: str) -> Response:
        if await manager.servers_without_blob(exchange, digest):
            raise GatewayError(404, f'blob "{digest}" not found')
        return Response()

    @router.post("/api/blobs/{digest}", dependencies=admins)
    async def upload(exchange: Exchange, digest: str) -> Response:
        if not (servers := await manager.servers_without_blob(exchange, digest)):
            return Response()
        await Upload(exchange, servers, digest).run()
        return Response(status_code=201)

    @router.post("/api/push", dependencies=admins)
    async def push() -> Response:
        raise GatewayError(
            501, "the gateway does not push: each server signs with its own key, so push from one"
        )

    return router
