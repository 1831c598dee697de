"""Characters that web pages, word processors and input methods put in place of plain ASCII.

A message names only the kind of character, because the text may be a Secret's.
"""

import re
from collections.abc import Mapping

_KINDS = {
    "a no-break or other special space; type a plain space": (r"\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000"),
    "an invisible character, such as a zero-width space; delete it": (
        r"\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff"
    ),
    "a curly quote; type a straight one": r"\u00ab\u00bb\u2018-\u201f",
    "a typographic dash; type a plain hyphen": r"\u2010-\u2015\u2212",
    "a full-width character; type it in ASCII": r"\u3001\u3002\uff01-\uff5e",
}
LOOKALIKE = re.compile("|".join(f"([{characters}])" for characters in _KINDS.values()))


def describe(found: re.Match[str]) -> str:
    """The kind of a match of LOOKALIKE, and what to do about it."""
    return list(_KINDS)[(found.lastindex or 1) - 1]


def lookalike_in(value: object) -> str | None:
    """The first lookalike in a text, described. Of a mapping, only the names of its fields count."""
    if isinstance(value, Mapping):
        return next(filter(None, map(lookalike_in, value)), None)
    found = LOOKALIKE.search(value) if isinstance(value, str) else None
    return describe(found) if found else None


def with_cause(message: str, value: object) -> str:
    """The message for a refused value, with the lookalike that the user may be unable to see in it."""
    cause = lookalike_in(value)
    return f"{message}; it has {cause}" if cause else message
