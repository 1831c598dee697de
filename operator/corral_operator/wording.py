"""Phrases for status messages."""

from collections.abc import Sequence


def few(names: Sequence[str], count: int = 0) -> str:
    """The first names, and how many are left out. `count` is the total, if the names are only its start."""
    more = max(count, len(names)) - 3
    return ", ".join(names[:3]) + (f" and {more} more" if more > 0 else "")


def named(noun: str, names: Sequence[str]) -> str:
    return f"{noun}{'s' if len(names) > 1 else ''} {few(names)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def clauses(*parts: str) -> str:
    return "; ".join(filter(None, parts))
