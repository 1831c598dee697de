"""Prompts without text: runs of tokens that are known by a number."""

# Each segment is (number, tokens). Segments with one number have the same tokens, as far as both go.
Prompt = tuple[tuple[int, int], ...]


def length(prompt: Prompt) -> int:
    return sum(tokens for _, tokens in prompt)


def shared(one: Prompt, other: Prompt) -> int:
    """How many leading tokens are the same."""
    same = 0
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            return same + (min(mine[1], theirs[1]) if mine[0] == theirs[0] else 0)
        same += mine[1]
    return same


def extended(prompt: Prompt, tokens: int) -> Prompt:
    """The prompt with more tokens in its last segment."""
    return (*prompt[:-1], (prompt[-1][0], prompt[-1][1] + tokens))


def as_bytes(prompt: Prompt) -> bytes:
    """Four bytes for each token, so that two prompts' bytes share what the prompts share."""
    return b"".join([number.to_bytes(4, "little") * tokens for number, tokens in prompt])
