"""Short ways to write JSON Schema. A named shape becomes one of the document's components."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode

Shape = dict[str, Any]

NAME = "x-name"


def about(shape: Shape, description: str) -> Shape:
    if NAME in shape:  # the component keeps its own description
        shape = {"allOf": [shape]}
    return shape | {"description": description} if description else shape


def text(description: str = "", **rules: Any) -> Shape:
    return about({"type": "string", **rules}, description)


def whole(description: str = "", **rules: Any) -> Shape:
    return about({"type": "integer", **rules}, description)


def number(description: str = "", **rules: Any) -> Shape:
    return about({"type": "number", **rules}, description)


def flag(description: str = "", **rules: Any) -> Shape:
    return about({"type": "boolean", **rules}, description)


def choice(*values: str) -> Shape:
    return text(enum=list(values))


def many(items: Shape, description: str = "", **rules: Any) -> Shape:
    return about({"type": "array", "items": items, **rules}, description)


def either(*shapes: Shape) -> Shape:
    return {"anyOf": list(shapes)}


def or_null(shape: Shape) -> Shape:
    return shape | {"type": [shape["type"], "null"]}


def mapping(description: str = "") -> Shape:
    return about({"type": "object"}, description)


def record(required: dict[str, Shape] | None = None, /, **optional: Shape) -> Shape:
    """Other fields may appear: the gateway passes on what it does not know."""
    shape: Shape = {"type": "object", "properties": (required or {}) | optional}
    return shape | {"required": list(required)} if required else shape


def named(name: str, shape: Shape) -> Shape:
    return shape | {NAME: name}


def of_model(model: type[BaseModel], mode: JsonSchemaMode = "serialization") -> Shape:
    schema = model.model_json_schema(mode=mode)
    definitions = schema.pop("$defs", {})

    def tidy(node: Any) -> Any:
        if isinstance(node, list):
            return [tidy(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            name = node["$ref"].rpartition("/")[2]
            return about(named(name, tidy(definitions[name])), node.get("description", ""))
        # A title only repeats the field's name, but a field may be called `title`.
        return {key: tidy(value) for key, value in node.items() if key != "title" or isinstance(value, dict)}

    return named(model.__name__, tidy(schema))


def event(data: Shape, *names: str) -> Shape:
    """A server-sent event whose data is JSON."""
    name = {"event": choice(*names)} if names else {}
    return record(name | {"data": text(contentMediaType="application/json", contentSchema=data)})
