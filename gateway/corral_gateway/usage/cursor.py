"""A reader's place in the ledger: a version and that version's random tag. Pure.

A restored database counts through the same versions again, but with other tags.
"""

TAG_LENGTH = 6
TAGS = 256  # a reader that is more versions behind gets all totals


def cursor_at(version: int, tags: str) -> str:
    return f"{version}-{tags[:TAG_LENGTH]}"


def version_of(cursor: str, version: int, tags: str) -> int | None:
    """The version that `cursor` names, if the ledger with these latest tags has come through it."""
    for age in range(len(tags) // TAG_LENGTH):
        if cursor == cursor_at(version - age, tags[age * TAG_LENGTH :]):
            return version - age
    return None
