"""The order of the workloads in each round."""

import random
from collections.abc import Sequence
from itertools import cycle, islice, pairwise, permutations

# One needs both models and the other needs one model twice, so a server must change models between them.
REQUIRED_SHIFTS = (("mixed", "chats"), ("chats", "mixed"))


def rounds(workloads: Sequence[str], count: int, seed: int) -> list[tuple[str, ...]]:
    """Shuffles that take the required shifts by turns, and repeat as few earlier shifts as they can."""
    rng = random.Random(seed)
    orders: list[tuple[str, ...]] = []
    seen: set[tuple[str, str]] = set()
    for shift in islice(cycle(rng.sample(REQUIRED_SHIFTS, 2)), count):
        choices = list(permutations(workloads))
        rng.shuffle(choices)
        choices = [order for order in choices if shift in pairwise(order)] or choices
        orders.append(min(choices, key=lambda order: len(seen.intersection(pairwise(order)))))
        seen.update(pairwise(orders[-1]))
    return orders
