"""Choosing a round's clients from the seed. Central privacy draws its own, in secret."""

import itertools
from collections.abc import Callable

from strategies import randomness


def cohort_size(clients: int, fraction: float) -> int:
    """A share of the clients, rounded, and at least one."""
    return min(clients, max(1, round(clients * fraction)))


def sample(
    clients: int,
    size: int,
    key: tuple[object, ...],
    barred: Callable[[int], bool] | None = None,
    most_barred: int = 0,
) -> list[int]:
    """Up to `size` positions among `clients`, in order, none of them `barred`."""
    drawn = randomness.generator(*key).choice(clients, min(clients, size + most_barred), False)
    allowed = itertools.filterfalse(barred, drawn.tolist()) if barred else drawn.tolist()
    return sorted(itertools.islice(allowed, size))
