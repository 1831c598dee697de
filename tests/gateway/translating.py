"""Requests as the wire layer sends them on, for tests that need no server."""

import json

from corral_gateway.wire import operations
from corral_gateway.wire.dialect import Destination
from tests.gateway.pools import HELLO

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PROTOCOLS = ("Ollama", "OpenAI")
VALID = {
    path: {"model": "Asked"} | fields
    for path, fields in {
        "/api/chat": {"messages": HELLO},
        CHAT: {"messages": HELLO},
        "/v1/completions": {"prompt": "Hello"},
        RESPONSES: {"input": "Hello"},
        MESSAGES: {"messages": HELLO, "max_tokens": 9},
    }.items()
}


def parsed(path, written=None, **fields):
    """The valid request with these fields, or the one that is `written`."""
    body = written or json.dumps(VALID[path] | fields)
    return operations.OPERATIONS[path].read(body.encode(), b"application/json")


def outbound(path, protocol, *, fixed=None, lacks_route=True, capabilities=(), **fields):
    to = Destination("sent", protocol, fixed or {}, None, "low", lacks_route, capabilities)
    return operations.outbound(operations.OPERATIONS[path], parsed(path, **fields), to)


def sent(path, protocol, **fields):
    return json.loads(outbound(path, protocol, **fields).body)
