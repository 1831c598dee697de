"""Splitting a raw answer that begins inside thinking."""

from hypothesis import given
from hypothesis import strategies as st

from corral_gateway.wire.continuation.scanners import ThinkingSplitter

TAG = "</think>"
pieces = st.lists(st.sampled_from(["a", " ", "\n", "<", "</", "think", ">", "b \n"]), max_size=12)


@given(pieces, st.integers(0, len(TAG)), pieces, st.booleans())
def test_pieces_are_split_as_their_whole_would_be(before, size, after, trims):
    stream = [*before, TAG[:size], TAG[size:], *after]
    thinking, _, text = "".join(stream).partition(TAG)
    splitter = ThinkingSplitter(TAG, trims=trims)
    got = tuple(map("".join, zip(*map(splitter.feed, stream), strict=True)))
    assert got == (thinking.rstrip() if trims else thinking, text.lstrip())
