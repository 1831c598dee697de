"""Finds what pasting has left in a manifest: code fences, tabs and lookalikes of ASCII."""

import json
import re
from collections.abc import Iterator

from corral_pool.compiler.index import Manifest, labels_of, list_in, section
from corral_pool.resources import API_VERSION, ROUTE_KIND
from corral_pool.resources.errors import shown
from corral_pool.resources.lookalikes import LOOKALIKE, describe, lookalike_in

_COMMENT = re.compile(r"(^|[ \t])#.*")
_FENCE = re.compile(r"\s*(```|~~~)")
_TAB = re.compile(r"[ -]*\t")
_CURLY_QUOTED = re.compile(r"[\u2018-\u201f].+[\u2018-\u201f]")


def cause_of_syntax_error(content: bytes, line: int) -> str | None:
    """Looks at the error's line, counted from 0, and the one before, as YAML often fails a line late."""
    lines = content.decode(json.detect_encoding(content), "replace").splitlines()[: line + 1]
    code = ((number, _COMMENT.sub("", text)) for number, text in enumerate(lines, 1))
    for number, text in [(number, text) for number, text in code if text.strip(" ")][-2:]:
        if _FENCE.match(text):
            return f"line {number} is a Markdown code fence; delete the fences"
        if _TAB.match(text):
            return f"line {number} is indented with a tab; indent with spaces"
        if found := LOOKALIKE.search(text):
            return f"line {number}, column {found.start() + 1} has {describe(found)}"
    return None


def silent_faults(manifest: Manifest) -> Iterator[str]:
    """The lookalikes that change the meaning and pass every other check, as "field: message"."""
    for field in ("apiVersion", "kind"):
        if cause := lookalike_in(manifest.get(field)):
            yield f"{field}: has {cause}"
    typed = manifest.get("apiVersion"), manifest.get("kind")
    if typed == ("v1", "Secret"):
        for label in labels_of(manifest):
            if cause := lookalike_in(label):
                yield f"metadata.labels: {shown(label)} has {cause}"
    elif typed == (API_VERSION, ROUTE_KIND):
        yield from _route_faults(section(manifest, "spec"))


def _route_faults(spec: Manifest) -> Iterator[str]:
    yield from _stop_faults("spec", spec)
    for number, backend in enumerate(list_in(spec, "backends")):
        if isinstance(backend, dict):
            model = backend.get("model")
            # An OpenAI server's id may be a path in any script, with that script's punctuation.
            if (cause := lookalike_in(model)) and LOOKALIKE.sub("", str(model)).isascii():
                yield f"spec.backends[{number}].model: has {cause}"
            yield from _stop_faults(f"spec.backends[{number}]", backend)


def _stop_faults(path: str, parent: Manifest) -> Iterator[str]:
    """Only quotes around a stop sequence count, as some models' stop tokens have full-width bars."""
    for number, stop in enumerate(list_in(section(parent, "options"), "stop")):
        if isinstance(stop, str) and _CURLY_QUOTED.fullmatch(stop):
            yield f"{path}.options.stop[{number}]: has {lookalike_in(stop)}"
