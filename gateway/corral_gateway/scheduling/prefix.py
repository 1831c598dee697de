"""A prompt as a chain of checksums: enough to tell how much two prompts share, and none of the text."""

from bisect import bisect_left
from itertools import pairwise
from zlib import crc32


def _block_ends() -> list[int]:
    """The offsets at which blocks end. Blocks grow, so that there are under 200, and stop at 16 MiB.

    The checksums of more than that would hold up the event loop.
    """
    ends = [128]
    while ends[-1] < 2**24:
        ends.append(ends[-1] + max(128, ends[-1] // 16))
    return ends


_ENDS = _block_ends()
_BLOCKS = [slice(start, end) for start, end in pairwise([0, *_ENDS])]


class Prefix:
    """The checksums of a prompt's leading blocks, each of which covers all before it."""

    __slots__ = ("chain", "head", "size")

    def __init__(self, prompt: bytes) -> None:
        chain: list[int] = []
        checksum = 0
        # No block has the last byte, which closes the JSON: the next turn will not have it.
        for block in _BLOCKS[: bisect_left(_ENDS, len(prompt))]:
            chain.append(checksum := crc32(prompt[block], checksum))
        self.chain, self.size, self.head = chain, len(prompt), chain[0] if chain else None

    @classmethod
    def known(cls, chain: list[int], size: int) -> "Prefix":
        """A prefix from checksums that another gateway has sent."""
        prefix = cls(b"")
        prefix.chain, prefix.size, prefix.head = chain, size, chain[0] if chain else None
        return prefix

    def shared(self, other: "Prefix") -> int:
        """How many leading bytes are the same, to within a block."""
        mine, theirs = self.chain, other.chain
        if self.head is None or self.head != other.head:
            return 0
        blocks = min(len(mine), len(theirs))
        if mine[blocks - 1] == theirs[blocks - 1]:
            return min(self.size, other.size)
        return _ENDS[bisect_left(range(blocks), True, key=lambda block: mine[block] != theirs[block]) - 1]


NO_PREFIX = Prefix(b"")
