"""Every route that runs a model, and the dialect of any path."""

from dataclasses import replace

from corral_gateway.wire import anthropic, ollama, openai, responses, transcriptions, translate
from corral_gateway.wire.dialect import Destination, Dialect, Operation, Outbound, ParsedRequest
from corral_gateway.wire.frames import named_event

OPERATIONS: dict[str, Operation] = {
    operation.path: operation
    for module in (ollama, openai, responses, anthropic, transcriptions)
    for operation in module.OPERATIONS
}
# Corral's own routes that stream. They have OpenAI's errors, and send named events.
TURN_PATHS = ("/v1/chat", "/v1/agent/run")
_TURNS = replace(openai.DIALECT, error_frame=lambda error: named_event(b"error", openai.error_body(error)))


def dialect_of(path: str) -> Dialect:
    if operation := OPERATIONS.get(path):
        return operation.dialect
    if path in TURN_PATHS:
        return _TURNS
    if path.startswith("/v1/messages/"):
        return anthropic.DIALECT
    return openai.DIALECT if path.startswith("/v1/") else ollama.DIALECT


def outbound(operation: Operation, request: ParsedRequest, to: Destination) -> Outbound | bytes:
    """The request for the server, or the client's whole plain answer if the server has nothing to do."""
    if to.protocol == "OpenAI" and operation.dialect is ollama.DIALECT:
        return translate.outbound(operation, request, to)
    return operation.outbound(request, to)
