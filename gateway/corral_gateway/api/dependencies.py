"""The request as a parameter of a FastAPI route. It is apart so that a sidecar loads no FastAPI."""

from typing import Annotated

from fastapi import Depends, Request

from corral_gateway.http.exchange import SCOPE_KEY, HttpExchange


async def _exchange(request: Request) -> HttpExchange:
    exchange: HttpExchange = request.scope[SCOPE_KEY]
    return exchange


Exchange = Annotated[HttpExchange, Depends(_exchange)]
