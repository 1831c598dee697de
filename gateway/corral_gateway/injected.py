"""The request as a parameter of a FastAPI route. It is apart so that a sidecar loads no FastAPI."""

from typing import Annotated

from fastapi import Depends, Request

from corral_gateway.client import SCOPE_KEY, Client


async def _the_client(request: Request) -> Client:
    client: Client = request.scope[SCOPE_KEY]
    return client


TheClient = Annotated[Client, Depends(_the_client)]
