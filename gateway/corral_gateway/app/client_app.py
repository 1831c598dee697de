"""The client port."""

from fastapi import APIRouter
from starlette.routing import Route, compile_path
from starlette.types import Receive, Scope, Send

from corral_gateway.api.dependencies import Api, no_route
from corral_gateway.api.discovery import discovery_routes
from corral_gateway.api.ledger import LedgerRoute
from corral_gateway.api.management import audit
from corral_gateway.api.management.routes import management_routes
from corral_gateway.api.sessions import routes as sessions
from corral_gateway.api.sessions.chat_model import ChatModels
from corral_gateway.api.usage.routes import own_usage_routes
from corral_gateway.app.gateway import Gateway
from corral_gateway.http.authenticator import answer_preflight, is_preflight
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.http.relay import relay
from corral_gateway.reference.routes import reference_routes
from corral_gateway.usage import messages
from corral_gateway.wire.operations import OPERATIONS

_NO_SUCH_ROUTE = "(other)"


class ClientApp(Api):
    """Authenticates and records every request. Those that run a model then skip FastAPI's layers, which
    cost more than all the rest."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__()
        self._gateway = gateway
        settings, ledger = gateway.settings, gateway.meter.ledger
        is_keeper = settings.keeps_usage and settings.under_operator
        self._ledger_route = LedgerRoute(ledger, gateway.seal) if ledger and is_keeper else None
        routers = _routers(gateway)
        for router in routers:
            self.include_router(router)
        paths = {route.path for router in routers for route in router.routes if isinstance(route, Route)}
        self._templates = [compile_path(path)[:2] for path in paths.union(sessions.CHAT_PATHS)]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send, self._gateway.budget)
        if exchange.path == messages.PATH and self._ledger_route:
            await exchange.serve(self._ledger_route.handle)  # not recorded, as a replica calls each second
            return
        recorder = self._gateway.recorder
        recorder.follow(exchange)
        try:
            await exchange.serve(self._handle)
        finally:
            recorder.forget(exchange)

    async def _handle(self, exchange: HttpExchange) -> None:
        gateway = self._gateway
        try:
            gateway.authenticator.admit(exchange)
        finally:  # which has taken any key off the path
            operation = OPERATIONS.get(exchange.path)
            exchange.route = exchange.path if operation else self._template_of(exchange.path)
            if not operation:
                audit.follow(exchange)
        if operation and exchange.scope["method"] == "POST":
            await relay(gateway.inference, exchange, operation, gateway.settings.max_body_bytes)
        elif is_preflight(exchange):
            await answer_preflight(exchange)
        elif operation:
            raise no_route(exchange, allow="POST")
        elif gateway.chat_forwarder and sessions.is_chat_path(exchange.path):
            sessions.refuse_anonymous_listing(exchange)
            await gateway.chat_forwarder.forward(exchange)
        else:
            await self.route_request(exchange)

    def _template_of(self, path: str) -> str:
        return next(
            (template for pattern, template in self._templates if pattern.match(path)), _NO_SUCH_ROUTE
        )


def _routers(gateway: Gateway) -> list[APIRouter]:
    inventory, dispatcher, settings, store = (
        gateway.inventory,
        gateway.dispatcher,
        gateway.settings,
        gateway.store,
    )
    models = ChatModels(gateway.inference, inventory, dispatcher, settings.default_model)
    return [
        discovery_routes(inventory, dispatcher, settings),
        management_routes(inventory, settings),
        own_usage_routes(gateway.meter),
        reference_routes(inventory, gateway.authenticator, settings.default_model),
        sessions.health_routes(inventory, dispatcher, store),
        sessions.agent_routes(models, settings.max_body_bytes),
        *([sessions.chat_routes(models, store, settings.max_body_bytes)] if store else []),
    ]
