"""The log line that each pull, create, copy and delete leaves, however it ends."""

import json
import logging

from corral_gateway.errors import Aborted, GatewayError, UpstreamError
from corral_gateway.http.exchange import HttpExchange

log = logging.getLogger(__name__)

_ACTIONS = {
    ("POST", "/api/pull"): "pull",
    ("POST", "/api/create"): "create",
    ("POST", "/api/copy"): "copy",
    ("DELETE", "/api/delete"): "delete",
}
_SCOPE_KEY = "corral.audit"
_LONGEST_NAME = 512


class AuditRecord:
    """What one request asked for, and what came of it."""

    def __init__(self, action: str, exchange: HttpExchange) -> None:
        self.model = self.source = ""  # the client's text; empty until the body has been read
        self.changed: dict[str, list[str]] = {}  # by model: the servers that made the change
        self._action = action
        self._next, exchange.on_end = exchange.on_end, self._write

    def _write(self, exchange: HttpExchange, error: GatewayError | None) -> None:
        if self._next is not None:
            self._next(exchange, error)
        line = {
            "action": self._action,
            "caller": exchange.caller.name,
            "user": exchange.caller.user or "",
            "id": exchange.id.decode(),
            "model": _loggable(self.model, exchange),
            "source": _loggable(self.source, exchange),
            "outcome": _outcome(error),
            "status": error.status if error else exchange.status,
            "changed": {_loggable(model, exchange): titles for model, titles in self.changed.items()},
        }
        log.info("Model change: %s", json.dumps(line))  # which escapes all but printable ASCII


def follow(exchange: HttpExchange) -> None:
    """Has the request logged when it ends, if it asks for a change."""
    if action := _ACTIONS.get((exchange.scope["method"], exchange.path)):
        exchange.scope[_SCOPE_KEY] = AuditRecord(action, exchange)


def record_of(exchange: HttpExchange) -> AuditRecord:
    record: AuditRecord = exchange.scope[_SCOPE_KEY]
    return record


def _outcome(error: GatewayError | None) -> str:
    if error is None:
        return "done"
    if isinstance(error, Aborted):
        return "abandoned"
    return "failed" if isinstance(error, UpstreamError) or error.status == 500 else "refused"


def _loggable(name: str, exchange: HttpExchange) -> str:
    if len(name) > _LONGEST_NAME:
        return name[:_LONGEST_NAME] + "..."
    return "" if exchange.caller.is_own_key(name) else name
