"""Every route that runs a model, and the dialect of any path."""

from corral_gateway.wire import anthropic, ollama, openai, responses, transcriptions, translate
from corral_gateway.wire.dialect import Destination, Dialect, Operation, Outbound, ParsedRequest

OPERATIONS: dict[str, Operation] = {
    operation.path: operation
    for module in (ollama, openai, responses, anthropic, transcriptions)
    for operation in module.OPERATIONS
}


def dialect_of(path: str) -> Dialect:
    if operation := OPERATIONS.get(path):
        return operation.dialect
    if path.startswith("/v1/messages/"):
        return anthropic.DIALECT
    return openai.DIALECT if path.startswith("/v1/") else ollama.DIALECT


def outbound(operation: Operation, request: ParsedRequest, to: Destination) -> Outbound | bytes:
    """The request for the server, or the client's whole plain answer if the server has nothing to do."""
    if to.protocol == "OpenAI" and operation.dialect is ollama.DIALECT:
        return translate.outbound(operation, request, to)
    return operation.outbound(request, to)
