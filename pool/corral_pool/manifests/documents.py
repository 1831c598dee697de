"""Reads one YAML or JSON file within fixed limits. No error repeats a value: it may be a Secret's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from corral_pool.manifests.pasted import cause_of_syntax_error
from corral_pool.resources.errors import shown
from corral_pool.resources.lookalikes import lookalike_in

MAX_FILE_BYTES = 16 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000  # what aliases add to a file, once expanded


class InvalidFile(Exception):
    """A file is not YAML within the limits. The message follows the file's name."""


class _Loader(yaml.CSafeLoader):
    """Reads YAML as kubectl does. It uses libyaml, whose errors, unlike PyYAML's, never quote the input."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if _is_text_to_kubectl(node):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError):
            raise yaml.constructor.ConstructorError(problem_mark=node.start_mark) from None


# Numbers to kubectl and in JSON, but text to PyYAML: 1e-2, 1.5e3 and -.5.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+|\.[0-9]+)$"),
    list("-+.0123456789"),
)


def _is_text_to_kubectl(node: yaml.Node) -> bool:
    """Whether this is a date, `=` or a base-60 number such as 12:30, which PyYAML would convert."""
    tag = node.tag.removeprefix("tag:yaml.org,2002:")
    converted = tag in ("timestamp", "value") or (tag in ("int", "float") and ":" in node.value)
    return converted and isinstance(node, yaml.ScalarNode)


def read_documents(path: Path) -> list[Any]:
    """The documents of a file. Raises OSError or InvalidFile."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise InvalidFile(f"is larger than {MAX_FILE_BYTES // 2**20} MiB; split it")
    try:
        _check_shape(yaml.parse(content, _Loader))
        return list(yaml.load_all(content, _Loader))
    except yaml.reader.ReaderError as error:
        raise InvalidFile(f"byte {error.position}: {error.reason}; save the file as UTF-8") from None
    except (yaml.constructor.ConstructorError, yaml.composer.ComposerError) as error:
        raise _at(error.problem_mark, "unusable tag, anchor or key; if this is text, quote it") from None
    except yaml.MarkedYAMLError as error:
        start = error.context_mark
        context = f" ({error.context} from line {start.line + 1})" if error.context and start else ""
        advice = ""
        if error.problem_mark and (cause := cause_of_syntax_error(content, error.problem_mark.line)):
            advice = f"; {cause}"
        elif "cannot start any token" in str(error.problem):
            advice = "; quote text that starts with @, ` or %"
        raise _at(error.problem_mark, f"not valid YAML: {error.problem}{context}{advice}") from None


def _at(mark: Any, message: str) -> InvalidFile:
    return InvalidFile(f"line {mark.line + 1}, column {mark.column + 1}: {message}")


@dataclass
class _Value:
    """A value as it would be with its aliases expanded."""

    anchor: str | None = None
    is_mapping: bool = False
    size: int = 1
    height: int = 0
    children: int = 0
    keys: set[str] = field(default_factory=set)

    def add(self, child: "_Value", event: yaml.Event) -> None:
        if self.is_mapping and self.children % 2 == 0 and isinstance(event, yaml.ScalarEvent):
            if event.value in self.keys:
                cause = lookalike_in(event.value)
                advice = f"it has {cause}" if cause else "remove one, or put --- between resources"
                raise _at(event.start_mark, f"duplicate key {shown(event.value)}; {advice}")
            self.keys.add(event.value)
        self.children += 1
        self.size += child.size
        self.height = max(self.height, child.height + 1)


def _check_shape(events: Iterable[yaml.Event]) -> None:
    """Refuses duplicate keys, deep nesting and alias bombs, before anything is built from them."""
    parents: list[_Value] = []
    anchors: dict[str | None, _Value] = {}
    aliased = 0
    for event in events:
        value = None
        if isinstance(event, yaml.DocumentStartEvent):
            anchors.clear()
        elif isinstance(event, yaml.CollectionStartEvent):
            parents.append(_Value(event.anchor, isinstance(event, yaml.MappingStartEvent)))
        elif isinstance(event, yaml.CollectionEndEvent):
            value = parents.pop()
        elif isinstance(event, yaml.ScalarEvent):
            value = _Value(event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            value = anchors.get(event.anchor)
            if value is None:
                raise _at(event.start_mark, "an alias with no finished anchor; quote text that starts with *")
            aliased += value.size
            if aliased > MAX_ALIASED_VALUES:
                raise _at(event.start_mark, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        if len(parents) + (value.height if value else 0) > MAX_DEPTH:
            raise _at(event.start_mark, f"nested more than {MAX_DEPTH} levels deep")
        if value and value.anchor:
            anchors[value.anchor] = value
        if value and parents:
            parents[-1].add(value, event)
