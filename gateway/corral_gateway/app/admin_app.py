"""The admin port."""

from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from corral_gateway.api.admin.report import build_report
from corral_gateway.api.admin.routes import monitoring_routes, status_routes
from corral_gateway.api.admin.status import StatusReader
from corral_gateway.api.dependencies import Api
from corral_gateway.api.usage.routes import admin_usage_routes
from corral_gateway.app.gateway import Gateway
from corral_gateway.config.pushed import PushedSource
from corral_gateway.http.exchange import HttpExchange
from corral_pool.report import Report

_ASK_FOR_KEY = b'Basic realm="Corral: an admin key as the password", charset="UTF-8"'


class AdminApp(Api):
    def __init__(self, gateway: Gateway, is_stopping: Callable[[], bool]) -> None:
        super().__init__()
        self._budget = gateway.budget
        inventory, dispatcher, recorder = gateway.inventory, gateway.dispatcher, gateway.recorder

        def report() -> Report:
            return build_report(inventory, dispatcher, gateway.digest)

        status = StatusReader(
            gateway.settings,
            inventory,
            gateway.admission,
            dispatcher,
            recorder,
            gateway.coordinator,
            gateway.meter,
            report,
            gateway.problems,
            is_stopping,
        )
        gateway.coordinator.answer_peer = status.answer_peer
        pushed = gateway.source if isinstance(gateway.source, PushedSource) else None
        self.include_router(monitoring_routes(inventory, recorder, gateway.authenticator, is_stopping))
        self.include_router(
            status_routes(gateway.authenticator, pushed, report, status.read, dispatcher.demand)
        )
        self.include_router(admin_usage_routes(gateway.authenticator, gateway.meter, inventory))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send, self._budget)
        if b"x-requested-with" not in exchange.headers:  # the page has its own form, and wants no prompt
            exchange.challenge = _ASK_FOR_KEY
        await exchange.serve(self.route_request)
