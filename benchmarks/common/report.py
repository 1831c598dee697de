"""Options and tables."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Collection, Iterable, Sequence


def add_names(parser: ArgumentParser, flag: str, known: Collection[str]) -> None:
    """An option that picks some of `known`, separated by commas. The default is all of them."""

    def names(text: str) -> list[str]:
        picked = text.split(",")
        if unknown := [name for name in picked if name not in known]:
            raise ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return [name for name in known if name in picked]

    parser.add_argument(flag, type=names, default=list(known), metavar="NAMES", help=",".join(known))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [head, ["---"] * len(head), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
