"""An OpenAPI document as one HTML page that has no script and fetches nothing."""

import json
import re
from html import escape
from importlib.resources import files
from typing import Any

from corral_gateway.reference.shapes import Shape

Node = dict[str, Any]

_RULES = {
    "default": "Default",
    "minimum": "At least",
    "maximum": "At most",
    "maxLength": "Longest",
    "pattern": "Pattern",
}


def render(document: Node) -> str:
    info, shapes = document["info"], _Shapes(document["components"]["schemas"])
    links, sections = [], []
    for tag in document["tags"]:
        name = escape(tag["name"])
        links.append(f"<h2>{name}</h2>")
        sections.append(f"<h2>{name}</h2>{_prose(tag['description'])}")
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                if tag["name"] in operation["tags"] and method != "head":
                    anchor = escape(operation["operationId"])
                    title = f'<b class="method {method}">{method.upper()}</b> <code>{escape(path)}</code>'
                    links.append(f'<a href="#{anchor}">{title}</a>')
                    body = _operation(operation, shapes, also_head="head" in methods)
                    sections.append(f'<section id="{anchor}"><h3>{title}</h3>{body}</section>')
    title = escape(info["title"])
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><link rel="icon" href="data:,">
<style>{files("corral_gateway.reference").joinpath("page.css").read_text()}</style></head>
<body><main><h1>{title} <small>{escape(info["version"])}</small></h1>{_prose(info["description"])}
<p>For tools, the same is in <a href="/api/openapi.yaml">openapi.yaml</a>.</p>
<nav aria-label="Routes">{"".join(links)}</nav>{"".join(sections)}</main></body></html>"""


def _operation(operation: Node, shapes: "_Shapes", *, also_head: bool) -> str:
    notes = [
        operation.get("description", ""),
        "It needs no key." if operation.get("security") == [] else "",
        "It also answers `HEAD`." if also_head else "",
    ]
    parts = [
        f"<p><strong>{escape(operation['summary'])}.</strong> {_inline(' '.join(notes))}</p>",
        f"<pre>{escape(operation['x-codeSamples'][0]['source'])}</pre>",
    ]
    if parameters := operation.get("parameters"):
        fields = {
            "properties": {p["name"]: p["schema"] for p in parameters},
            "required": [p["name"] for p in parameters if p.get("required")],
        }
        parts.append(_fold("Parameters", shapes.fields(fields), is_open=True))
    for media, content in operation.get("requestBody", {}).get("content", {}).items():
        parts.append(_fold(f"Request `{media}`", shapes.whole(content["schema"]), is_open=True))
    errors = []
    error_bodies: dict[str, list[str]] = {}
    for status, response in operation["responses"].items():
        contents = response.get("content", {})
        if int(status) >= 400:
            errors.append(f"<tr><th>{status}</th><td>{_inline(response['description'])}</td></tr>")
            body = contents["application/json"]["schema"]
            error_bodies.setdefault(shapes.whole(body), []).append(status)
            continue
        if not contents:
            parts.append(_fold(f"Response {status}", "<p>No body.</p>"))
        for media, content in contents.items():
            if "itemSchema" in content:
                parts.append(_fold(f"Stream {status} `{media}`", shapes.whole(content["itemSchema"])))
            else:
                parts.append(_fold(f"Response {status} `{media}`", shapes.whole(content["schema"])))
    bodies = "".join(f"<h4>Body of {', '.join(codes)}</h4>{body}" for body, codes in error_bodies.items())
    codes = " ".join(f"`{status}`" for status in operation["responses"] if int(status) >= 400)
    return "".join([*parts, _fold(f"Errors {codes}", f"<table>{''.join(errors)}</table>{bodies}")])


class _Shapes:
    def __init__(self, components: dict[str, Shape]) -> None:
        self._components = components

    def whole(self, shape: Shape) -> str:
        return self.fields(shape) or f"<p>{escape(self._kind(shape))}</p>"

    def fields(self, shape: Shape) -> str:
        """The fields of the objects that a shape is or holds; empty if there are none."""
        shape = self._resolved(shape)
        if "items" in shape:
            return self.fields(shape["items"])
        if forms := [form for option in shape.get("anyOf", ()) if (form := self.fields(option))]:
            return "<h4>or</h4>".join(forms)
        rows = [
            self._row(name, self._resolved(field), name in shape.get("required", ()))
            for name, field in shape.get("properties", {}).items()
        ]
        return f"<ul>{''.join(rows)}</ul>" if rows else ""

    def _row(self, name: str, shape: Shape, is_required: bool) -> str:
        rules = [
            f"{label}: `{json.dumps(shape[key])}`."
            for key, label in _RULES.items()
            if shape.get(key) is not None
        ]
        words = _inline(" ".join([shape.get("description", ""), *rules]))
        mark = " <em>required</em>" if is_required else ""
        inner = self.fields(shape)
        return (
            f"<li><code>{escape(name)}</code><span><i>{escape(self._kind(shape))}</i>{mark} {words}</span>"
            f"{_fold(f'Fields of {name}', inner) if inner else ''}</li>"
        )

    def _kind(self, shape: Shape) -> str:
        shape = self._resolved(shape)
        if values := shape.get("enum", [shape["const"]] if "const" in shape else []):
            return " | ".join(map(json.dumps, values))
        if "anyOf" in shape:
            return " | ".join(dict.fromkeys(map(self._kind, shape["anyOf"])))
        kinds = shape.get("type", "any")
        kind = kinds if isinstance(kinds, str) else " | ".join(kinds)
        return kind.replace("array", f"array of {self._kind(shape['items'])}") if "items" in shape else kind

    def _resolved(self, shape: Shape) -> Shape:
        if "$ref" in shape:
            return self._components[shape["$ref"].rpartition("/")[2]]
        if inner := shape.get("contentSchema") or next(iter(shape.get("allOf", ())), None):
            return self._resolved(inner) | {key: shape[key] for key in shape.keys() & {"description"}}
        return shape


def _fold(title: str, body: str, *, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{_inline(title)}</summary>{body}</details>"


def _prose(words: str) -> str:
    return "".join(f"<p>{_inline(paragraph)}</p>" for paragraph in words.split("\n\n"))


def _inline(words: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(words))
