"""Every route that runs a model, and the dialect of any path."""

from corral_gateway.wire import ollama, openai
from corral_gateway.wire.dialect import Dialect

OPERATIONS = {operation.path: operation for operation in (*ollama.OPERATIONS, *openai.OPERATIONS)}


def dialect_of(path: str) -> Dialect:
    return openai.DIALECT if path.startswith("/v1/") else ollama.DIALECT
