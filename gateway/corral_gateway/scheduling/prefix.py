"""A prompt as a chain of checksums: enough to tell how much two prompts share, and none of the text."""

from bisect import bisect_left
from zlib import crc32


def _block_ends() -> list[int]:
    """The offsets at which blocks end. Blocks grow, so that the longest prompt has under 250."""
    ends = [128]
    while ends[-1] < 2**30:
        ends.append(ends[-1] + max(128, ends[-1] // 16))
    return ends


_ENDS = _block_ends()


class Prefix:
    """The checksums of a prompt's leading blocks, each of which covers all before it."""

    __slots__ = ("chain", "head", "size")

    def __init__(self, prompt: bytes) -> None:
        self.size = size = len(prompt)
        self.chain: list[int] = []
        start = checksum = 0
        for end in _ENDS:
            if end >= size:  # the last byte closes the JSON, and the next turn will not have it
                break
            checksum = crc32(prompt[start:end], checksum)
            self.chain.append(checksum)
            start = end
        self.head = self.chain[0] if self.chain else None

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
