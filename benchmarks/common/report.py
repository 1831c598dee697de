"""Options and tables."""

import fnmatch
import shutil
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path


def add_names(parser: ArgumentParser, flag: str, known: Collection[str]) -> None:
    """An option that picks some of `known`, by names or patterns with commas between. The default is all."""

    def names(text: str) -> list[str]:
        picked = text.split(",")
        if unknown := [name for name in picked if not fnmatch.filter(known, name)]:
            raise ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return [name for name in known if any(fnmatch.fnmatch(name, each) for each in picked)]

    parser.add_argument(flag, type=names, default=list(known), metavar="NAMES", help=", ".join(known))


def add_peer(parser: ArgumentParser) -> None:
    """The option `--peer`, which names the `corral` command of another install."""

    def command(text: str) -> Path:
        if not (found := shutil.which(text)):
            raise ArgumentTypeError(f"{text!r} is not a command")
        return Path(found).absolute()  # a gateway runs in a folder of its own

    text = "another install's `corral`, such as an earlier release, to measure in the same run"
    parser.add_argument("--peer", type=command, metavar="COMMAND", help=text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def print_table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [head, ["---"] * len(head), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
