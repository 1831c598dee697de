"""Whether splitting a batch pays, and how large its next part is. Pure."""

from collections.abc import Sequence
from typing import NamedTuple

from corral_gateway.scheduling.candidate import Candidate
from corral_gateway.scheduling.speed import LOAD, PROMPT

# A part is what a short query may have to wait for.
_LONGEST_SECONDS = 1.0
# Each call has a fixed cost on the server, which a smaller part would not repay.
_SHORTEST_SECONDS = 0.1
FEWEST_TOKENS = 256


class NextPart(NamedTuple):
    tokens: float  # all that are left, if no further split pays
    servers: int  # how many parts may run at once


def next_part(tokens: float, candidates: Sequence[Candidate]) -> NextPart:
    """The next part of the tokens that are left. The last parts shrink, so that servers end together."""
    useful = _worth_using(tokens, candidates)
    if not useful or (len(useful) == 1 and useful[0].server_model.parallel > 1):
        return NextPart(tokens, 1)  # a query needs no gap there, as it finds another slot
    per_second = sum(1 / c.server_model.speed.seconds(PROMPT) for c in useful) / len(useful)
    fewest = max(per_second * _SHORTEST_SECONDS, FEWEST_TOKENS)
    size = max(min(tokens / len(useful), per_second * _LONGEST_SECONDS), fewest)
    return NextPart(tokens if tokens - size < fewest else size, len(useful))


def _worth_using(tokens: float, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that would have the model loaded before the first of them alone had read all the tokens."""
    loads = {candidate: _load_seconds(candidate) for candidate in candidates}
    ends = (load + tokens * c.server_model.speed.seconds(PROMPT) for c, load in loads.items())
    end = min(ends, default=0.0)
    return [candidate for candidate, load in loads.items() if load < end]


def _load_seconds(candidate: Candidate) -> float:
    server_model, host = candidate.server_model, candidate.server_model.host
    is_ready = server_model.model in host.runners or not host.config.loads
    return 0.0 if is_ready else server_model.speed.seconds(LOAD)
