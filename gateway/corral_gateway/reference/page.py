"""The OpenAPI document as one HTML page that loads nothing else."""

import json
import re
import shlex
from html import escape
from importlib.resources import files
from typing import Any

from corral_gateway.http.csp import csp_hash
from corral_gateway.reference.document import document, entries, examples, operation_id
from corral_gateway.reference.json_schema import Schema
from corral_gateway.reference.models import ExampleModels

Node = dict[str, Any]

_RULES = {
    "default": "Default",
    "minimum": "At least",
    "maximum": "At most",
    "maxLength": "Longest",
    "pattern": "Pattern",
}
_SLOT = "\0"  # on both sides of the name of a part that depends on the reader
_KEY_FORM = """<form hidden><label>To see this pool's models in the examples, enter a key:
<input name="key" type="password" autocomplete="off" required></label> <button>Show</button>
<output name="result"></output></form>"""


class Page:
    """Makes once what all readers share."""

    def __init__(self) -> None:
        style, script = (
            files("corral_gateway.reference").joinpath(f"page.{kind}").read_text() for kind in ("css", "js")
        )
        self.policy = (
            f"default-src 'none'; script-src {csp_hash(script)}; style-src {csp_hash(style)}; "
            "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        )
        self._pieces = _template(document(), style, script).split(_SLOT)

    def render(self, address: str, models: ExampleModels | None) -> str:
        """`models` is None for a reader who needs a key to list any."""
        slots = {"address": escape(shlex.quote(address)), "form": "" if models else _KEY_FORM}
        for _, entry in entries():
            slots[operation_id(entry)] = "".join(
                (f"<h4>{escape(label)}</h4>" if index else "")
                + f'<div class="example"><pre>{escape(command)}</pre></div>'
                for index, (label, command) in enumerate(examples(entry, address, models).items())
            )
        return "".join(slots[piece] if index % 2 else piece for index, piece in enumerate(self._pieces))


def _template(document: Node, style: str, script: str) -> str:
    info, renderer = document["info"], _SchemaRenderer(document["components"]["schemas"])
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
                    body = _operation(operation, renderer, also_head="head" in methods)
                    sections.append(f'<section id="{anchor}"><h3>{title}</h3>{body}</section>')
    title = escape(info["title"])
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title><link rel="icon" href="data:,">
<style>{style}</style></head>
<body><main data-address="{_SLOT}address{_SLOT}">
<h1>{title} <small>{escape(info["version"])}</small></h1>{_prose(info["description"])}
<p>For tools, the same is in <a id="specification" href="/api/openapi.yaml">openapi.yaml</a>.</p>
{_SLOT}form{_SLOT}
<nav aria-label="Routes">{"".join(links)}</nav>{"".join(sections)}</main>
<script>{script}</script></body></html>"""


def _operation(operation: Node, renderer: "_SchemaRenderer", *, also_head: bool) -> str:
    notes = [
        operation.get("description", ""),
        "It needs no key." if operation.get("security") == [] else "",
        "It also answers `HEAD`." if also_head else "",
    ]
    parts = [
        f"<p><strong>{escape(operation['summary'])}.</strong> {_inline(' '.join(notes))}</p>",
        _SLOT + operation["operationId"] + _SLOT,
    ]
    if parameters := operation.get("parameters"):
        fields = {
            "properties": {p["name"]: p["schema"] for p in parameters},
            "required": [p["name"] for p in parameters if p.get("required")],
        }
        parts.append(_fold("Parameters", renderer.fields(fields), is_open=True))
    for media, content in operation.get("requestBody", {}).get("content", {}).items():
        parts.append(_fold(f"Request `{media}`", renderer.render(content["schema"]), is_open=True))
    errors = []
    error_bodies: dict[str, list[str]] = {}
    for status, response in operation["responses"].items():
        contents = response.get("content", {})
        if int(status) >= 400:
            errors.append(f"<tr><th>{status}</th><td>{_inline(response['description'])}</td></tr>")
            body = contents["application/json"]["schema"]
            error_bodies.setdefault(renderer.render(body), []).append(status)
            continue
        if not contents:
            parts.append(_fold(f"Response {status}", "<p>No body.</p>"))
        for media, content in contents.items():
            if "itemSchema" in content:
                parts.append(_fold(f"Stream {status} `{media}`", renderer.render(content["itemSchema"])))
            else:
                parts.append(_fold(f"Response {status} `{media}`", renderer.render(content["schema"])))
    bodies = "".join(f"<h4>Body of {', '.join(codes)}</h4>{body}" for body, codes in error_bodies.items())
    codes = " ".join(f"`{status}`" for status in operation["responses"] if int(status) >= 400)
    return "".join([*parts, _fold(f"Errors {codes}", f"<table>{''.join(errors)}</table>{bodies}")])


class _SchemaRenderer:
    def __init__(self, components: dict[str, Schema]) -> None:
        self._components = components

    def render(self, schema: Schema) -> str:
        return self.fields(schema) or f"<p>{escape(self._kind(schema))}</p>"

    def fields(self, schema: Schema) -> str:
        """The fields of the objects that a schema is or holds; empty if there are none."""
        schema = self._resolved(schema)
        if "items" in schema:
            return self.fields(schema["items"])
        if forms := [form for variant in schema.get("anyOf", ()) if (form := self.fields(variant))]:
            return "<h4>or</h4>".join(forms)
        rows = [
            self._row(name, self._resolved(field), name in schema.get("required", ()))
            for name, field in schema.get("properties", {}).items()
        ]
        return f"<ul>{''.join(rows)}</ul>" if rows else ""

    def _row(self, name: str, schema: Schema, is_required: bool) -> str:
        rules = [
            f"{label}: `{json.dumps(schema[key])}`."
            for key, label in _RULES.items()
            if schema.get(key) is not None
        ]
        words = _inline(" ".join([schema.get("description", ""), *rules]))
        mark = " <em>required</em>" if is_required else ""
        inner = self.fields(schema)
        return (
            f"<li><code>{escape(name)}</code><span><i>{escape(self._kind(schema))}</i>{mark} {words}</span>"
            f"{_fold(f'Fields of {name}', inner) if inner else ''}</li>"
        )

    def _kind(self, schema: Schema) -> str:
        schema = self._resolved(schema)
        if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
            return " | ".join(map(json.dumps, values))
        if "anyOf" in schema:
            return " | ".join(dict.fromkeys(map(self._kind, schema["anyOf"])))
        kinds = schema.get("type", "any")
        kind = kinds if isinstance(kinds, str) else " | ".join(kinds)
        return kind.replace("array", f"array of {self._kind(schema['items'])}") if "items" in schema else kind

    def _resolved(self, schema: Schema) -> Schema:
        if "$ref" in schema:
            return self._components[schema["$ref"].rpartition("/")[2]]
        if inner := schema.get("contentSchema") or next(iter(schema.get("allOf", ())), None):
            return self._resolved(inner) | {key: schema[key] for key in schema.keys() & {"description"}}
        return schema


def _fold(title: str, body: str, *, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{_inline(title)}</summary>{body}</details>"


def _prose(words: str) -> str:
    return "".join(f"<p>{_inline(paragraph)}</p>" for paragraph in words.split("\n\n"))


def _inline(words: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(words))
