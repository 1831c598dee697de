"""Every route that runs a model, and the dialect of any path."""

from corral_gateway.wire import ollama, openai
from corral_gateway.wire.dialect import Ask, Destination, Dialect, Operation, Outbound

OPERATIONS = {operation.path: operation for operation in (*ollama.OPERATIONS, *openai.OPERATIONS)}


def dialect_of(path: str) -> Dialect:
    return openai.DIALECT if path.startswith("/v1/") else ollama.DIALECT


def outbound(operation: Operation, ask: Ask, to: Destination) -> Outbound | bytes:
    """The request for the server, or the client's whole plain answer if the server has nothing to do."""
    return operation.outbound(ask, to)
