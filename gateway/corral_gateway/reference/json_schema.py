"""Short ways to write JSON Schema. A named schema becomes one of the document's components."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode

Schema = dict[str, Any]

NAME = "x-name"


def described(schema: Schema, description: str) -> Schema:
    if NAME in schema:  # the component keeps its own description
        schema = {"allOf": [schema]}
    return schema | {"description": description} if description else schema


def text(description: str = "", **rules: Any) -> Schema:
    return described({"type": "string", **rules}, description)


def integer(description: str = "", **rules: Any) -> Schema:
    return described({"type": "integer", **rules}, description)


def number(description: str = "", **rules: Any) -> Schema:
    return described({"type": "number", **rules}, description)


def boolean(description: str = "", **rules: Any) -> Schema:
    return described({"type": "boolean", **rules}, description)


def choice(*values: str) -> Schema:
    return text(enum=list(values))


def array(items: Schema, description: str = "", **rules: Any) -> Schema:
    return described({"type": "array", "items": items, **rules}, description)


def any_of(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def nullable(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}


def mapping(description: str = "") -> Schema:
    return described({"type": "object"}, description)


def record(required: dict[str, Schema] | None = None, /, **optional: Schema) -> Schema:
    """An object's schema. It allows other fields, as the gateway passes on what it does not know."""
    schema: Schema = {"type": "object", "properties": (required or {}) | optional}
    return schema | {"required": list(required)} if required else schema


def named(name: str, schema: Schema) -> Schema:
    return schema | {NAME: name}


def of_model(model: type[BaseModel], mode: JsonSchemaMode = "serialization") -> Schema:
    schema = model.model_json_schema(mode=mode)
    definitions = schema.pop("$defs", {})

    def tidy(node: Any) -> Any:
        if isinstance(node, list):
            return [tidy(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            name = node["$ref"].rpartition("/")[2]
            return described(named(name, tidy(definitions[name])), node.get("description", ""))
        # A title only repeats the field's name, but a field may be called `title`.
        return {key: tidy(value) for key, value in node.items() if key != "title" or isinstance(value, dict)}

    return named(model.__name__, tidy(schema))


def event(data: Schema, *names: str) -> Schema:
    """A server-sent event whose data is JSON."""
    name = {"event": choice(*names)} if names else {}
    return record(name | {"data": text(contentMediaType="application/json", contentSchema=data)})
