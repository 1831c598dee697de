"""The OpenAPI document of the client port."""

import re
from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import yaml

from corral_gateway.http.authenticator import OPEN_PATHS
from corral_gateway.reference import anthropic, chats, curl, ollama, openai, optional, pool, usage
from corral_gateway.reference.entry import EVENTS, EXAMPLE_EMBEDDER, EXAMPLE_MODEL, FILE, JSON, LINES, Entry
from corral_gateway.reference.json_schema import NAME, Schema
from corral_gateway.reference.models import ExampleModels
from corral_gateway.wire.operations import dialect_of

GROUPS = (
    ("Chats", "The gateway keeps the conversation, and runs a route's tools.", chats.ENTRIES),
    ("Ollama", "Relayed to a server of the pool, with any further fields that it knows.", ollama.ENTRIES),
    (
        "OpenAI",
        "For OpenAI's SDKs, with `/v1` as the base URL. Only a relayed request keeps further fields.",
        openai.ENTRIES,
    ),
    (
        "Anthropic",
        "For Anthropic's SDKs. Only a relayed request keeps further fields.",
        anthropic.ENTRIES,
    ),
    ("Others", "Relayed to a server that has the route. If none does, the status is 501.", optional.ENTRIES),
    ("Discovery", "What the pool has, told as one Ollama would.", pool.DISCOVERY),
    ("Usage", usage.INTRODUCTION, usage.ENTRIES),
    ("Management", "Changes to the servers' models. Only an admin key makes one.", pool.MANAGEMENT),
)

_INTRODUCTION = f"""\
Many Ollama servers behind one address.

If the gateway has keys, send one as `Authorization: Bearer KEY` or `X-Api-Key: KEY`. The examples read it \
from `$KEY`. To call a gateway with `--allow-anonymous` without a key, leave that line out.

At `/api/`, the examples of chats and embeddings use models that the reader may list. Where there is none, \
`{EXAMPLE_MODEL}` and `{EXAMPLE_EMBEDDER}` stand in; `/api/tags` lists yours. A JSON body needs no \
`Content-Type`. A stream that fails after it began keeps its status 200, and ends with an error."""

_ERROR_SCHEMAS = {
    dialect_of("/api/chat").error_body: ollama.ERROR,
    dialect_of("/v1/completions").error_body: openai.ERROR,
    dialect_of("/v1/messages").error_body: anthropic.ERROR,
}
_AUTH_ERRORS = {401: "The key is wrong, or one is needed.", 403: "The `Origin` or the `Host` is not allowed."}
_BODY_ERRORS = {
    400: "The request is not valid. The message says why.",
    413: "The body is too large.",
    415: "`Content-Encoding` is neither gzip nor zstd.",
}


def document() -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for tag, entry in entries():
        paths.setdefault(entry.path, {})[entry.method.lower()] = _operation(tag, entry)
    schemas: dict[str, Schema] = {}
    return {
        "openapi": "3.2.0",  # the first that can describe the items of a stream
        "info": {"title": "Corral API", "version": version("corral"), "description": _INTRODUCTION},
        "servers": [
            {"url": "/", "description": "The gateway that this document came from"},
            {"url": curl.ADDRESS, "description": "A gateway on this machine"},
        ],
        "security": [{"bearer": []}, {"apiKey": []}],
        "tags": [{"name": name, "description": description} for name, description, _ in GROUPS],
        "paths": _with_references(paths, schemas),
        "components": {
            "securitySchemes": {
                "bearer": {"type": "http", "scheme": "bearer"},
                "apiKey": {"type": "apiKey", "in": "header", "name": "X-Api-Key"},
            },
            "schemas": dict(sorted(schemas.items())),
        },
    }


def as_yaml() -> str:
    body = yaml.dump(document(), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
    return f"# Written by `python -m corral_gateway.reference > openapi.yaml`. Do not edit.\n{body}"


def entries() -> Iterator[tuple[str, Entry]]:
    for tag, _, group in GROUPS:
        for entry in group:
            yield tag, entry
            if entry.also_head:
                yield tag, replace(entry, method="HEAD")


def operation_id(entry: Entry) -> str:
    return "_".join(re.findall(r"[a-z0-9]+", f"{entry.method} {entry.path}".lower()))


def examples(entry: Entry, address: str, models: ExampleModels | None) -> dict[str, str]:
    return curl.examples(entry, address, models or ExampleModels(), needs_key=_needs_key(entry))


def _needs_key(entry: Entry) -> bool:
    return (entry.path.rstrip("/") or "/") not in OPEN_PATHS


def _operation(tag: str, entry: Entry) -> dict[str, Any]:
    operation: dict[str, Any] = {
        "operationId": operation_id(entry),
        "tags": [tag],
        "summary": entry.summary,
    }
    if entry.description:
        operation["description"] = entry.description
    if not _needs_key(entry):
        operation["security"] = []
    if entry.parameters:
        operation["parameters"] = [
            {"name": p.name, "schema": p.schema}
            | ({"in": "path", "required": True} if f"{{{p.name}}}" in entry.path else {"in": "query"})
            for p in entry.parameters
        ]
    if entry.body:
        shown = {} if entry.body_type == FILE else {"example": entry.example}
        content = {entry.body_type: {"schema": entry.body, **shown}}
        operation["requestBody"] = {"required": True, "content": content}
    samples = [
        {"lang": "Shell", "label": label, "source": command}
        for label, command in examples(entry, curl.ADDRESS, None).items()
    ]
    return operation | {"responses": _responses(entry), "x-codeSamples": samples}


def _responses(entry: Entry) -> dict[str, Any]:
    def response(description: str, by_media: dict[str, Schema]) -> dict[str, Any]:
        content = {
            media: {"itemSchema" if media in (LINES, EVENTS) else "schema": schema}
            for media, schema in by_media.items()
        }
        return {"description": description} | (
            {"content": content} if content and entry.method != "HEAD" else {}
        )

    responses = {}
    if entry.status:
        responses[str(entry.status)] = response(HTTPStatus(entry.status).phrase, dict(entry.replies))
    responses |= {str(status): response(meaning, {}) for status, meaning in entry.other_successes.items()}
    schema = _ERROR_SCHEMAS[dialect_of(entry.path).error_body]
    errors = {
        **_AUTH_ERRORS,
        **(_BODY_ERRORS if entry.body and entry.body_type != FILE else {}),
        **entry.errors,
    }
    if 403 in entry.errors:
        errors[403] = f"{entry.errors[403]} Or the `Origin` or the `Host` is not allowed."
    if "{" in entry.path:
        errors.setdefault(404, "The path is not this route's.")
    for status, cause in sorted(errors.items()):
        by_media = {JSON: entry.error_schemas.get(status, schema)}
        if status == 404 and "{" in entry.path:  # a value with a slash leads to no route
            by_media["text/plain"] = {"type": "string"}
        responses[str(status)] = response(cause, by_media)
    return responses


def _with_references(node: Any, schemas: dict[str, Schema]) -> Any:
    """A copy of the node in which each named schema has moved to `schemas`."""
    if isinstance(node, list):
        return [_with_references(item, schemas) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _with_references(value, schemas) for key, value in node.items() if key != NAME}
    if NAME not in node:
        return copy
    if schemas.setdefault(node[NAME], copy) != copy:
        raise ValueError(f"two schemas are named {node[NAME]}")
    return {"$ref": f"#/components/schemas/{node[NAME]}"}


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that writes multi-line text as a block."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)
