"""Validation errors in the user's terms: the field's path and what to do, never its value."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from corral_pool.resources.lookalikes import lookalike_in, with_cause
from corral_pool.verdicts import Problem

_LONGEST_QUOTE = 80
_MOST_PROBLEMS = 20
_WORDING = {
    "missing": "is required",
    "model_type": "must be a mapping of fields",
    "dict_type": "must be a mapping of fields",
    "list_type": "must be a list",
    "string_type": "must be a string; put a number, true or false in quotes",
    "int_type": "must be a whole number, without quotes",
    "float_type": "must be a number, without quotes",
    "finite_number": "must be a finite number",
    "bool_type": "must be true or false, without quotes",
    "literal_error": "must be {expected}",
    "greater_than_equal": "must be at least {ge:.0f}",
    "less_than_equal": "must be at most {le:.0f}",
    "too_short": "needs at least {min_length} entry",
    "too_long": "may have at most {max_length} entries",
    "value_error": "{error}",
}


def shown(text: object) -> str:
    """A user's word, made fit for one line of a message."""
    whole = str(text)
    cut = whole if len(whole) <= _LONGEST_QUOTE else whole[:_LONGEST_QUOTE] + "..."
    return cut if cut.isprintable() else ascii(cut)


def closest(word: object, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_lower = {choice.lower(): choice for choice in sorted(choices)}
    matches = get_close_matches(shown(word).lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[matches[0]] if matches else None


def unknown_field(name: object, known: Sequence[str]) -> str:
    if cause := lookalike_in(name):
        return f"unknown field; its name or indentation has {cause}"
    guess = closest(name, known)
    return "unknown field; " + (f"did you mean {guess}?" if guess else f"the fields are {', '.join(known)}")


def problems_in(error: ValidationError, model: type[BaseModel], prefix: str = "") -> list[Problem]:
    problems = [
        Problem("Accepted", "InvalidSpec", _path(prefix, detail["loc"]), _message(detail, model))
        for detail in error.errors(include_url=False)[:_MOST_PROBLEMS]
    ]
    return sorted(problems, key=lambda problem: problem.field)


def _path(prefix: str, location: Sequence[int | str]) -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{shown(step)}" for step in location if step != "[key]"
    )
    return (prefix + "".join(steps)).removeprefix(".")


def _message(detail: ErrorDetails, model: type[BaseModel]) -> str:
    if detail["type"] == "extra_forbidden":
        *parents, name = detail["loc"]
        return unknown_field(name, _fields_at(model, parents))
    if detail["type"] == "string_type" and detail["input"] is None:
        return "is empty"
    wording = _WORDING.get(detail["type"])
    message = wording.format(**detail.get("ctx", {})) if wording else detail["msg"]
    return message if detail["type"] == "string_too_long" else with_cause(message, detail["input"])


def _fields_at(model: type[BaseModel], location: Sequence[int | str]) -> list[str]:
    fields = {field.alias or name: field.annotation for name, field in model.model_fields.items()}
    names = [step for step in location if isinstance(step, str)]
    return _fields_at(_models_in(fields[names[0]])[0], names[1:]) if names else list(fields)


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    if arguments := get_args(annotation):
        return [model for argument in arguments for model in _models_in(argument)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, BaseModel) else []
