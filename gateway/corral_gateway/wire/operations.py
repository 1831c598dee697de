"""Every route that runs a model, and the dialect of any path."""

from dataclasses import replace

from corral_gateway.errors import GatewayError
from corral_gateway.wire import (
    anthropic,
    images,
    ollama,
    openai,
    relayed,
    responses,
    speech,
    transcriptions,
    translation,
)
from corral_gateway.wire.dialect import Destination, Dialect, Operation, Outbound, ParsedRequest
from corral_gateway.wire.frames import named_event
from corral_gateway.wire.translation.canonical import ANY_JSON

OPERATIONS: dict[str, Operation] = {
    operation.path: operation
    for module in (ollama, openai, responses, anthropic, transcriptions, speech, images, relayed)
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
    is_native = operation.dialect is ollama.DIALECT
    if to.protocol == "Ollama":
        # Ollama's own /v1 can neither be told a context nor be kept from cutting a prompt.
        is_foreign = not is_native and operation.path in translation.PATHS
    else:
        is_foreign = is_native or (to.lacks_route and can_translate(operation))
    return translation.outbound(operation, request, to) if is_foreign else operation.outbound(request, to)


def only_relays(operation: Operation, to: Destination) -> bool:
    """Whether `outbound` leaves the prompt unread, and so takes no longer for a large one."""
    return operation.dialect is ollama.DIALECT and to.protocol == "Ollama" and to.cut is None


def asks_to_unload(operation: Operation, request: ParsedRequest) -> bool:
    """Whether the client's own `keep_alive` is 0, on a route on which Ollama reads it."""
    written = request.fields.get("keep_alive")
    if written is None or not (operation.dialect is ollama.DIALECT or operation is relayed.DECISIONS):
        return False
    return ollama.is_zero_duration(written)


def can_translate(operation: Operation) -> bool:
    """Whether an OpenAI-style server that lacks the operation's route can run it as a chat completion."""
    return operation is anthropic.MESSAGES or operation is responses.RESPONSES


def output_schema(operation: Operation, request: ParsedRequest) -> bytes:
    """The JSON schema that constrains the output. Empty if there is none, or if it cannot be read."""
    read = translation.OUTPUT_FORMATS.get(operation.path)
    try:
        schema = read(request.fields) if read else None
    except GatewayError:
        return b""
    return b"" if schema is None or schema == ANY_JSON else bytes(schema)
