"""The coordinate-wise trimmed mean and median (Yin et al. 2018)."""

import math

from torch import Tensor

from strategies.matrix import Matrix
from strategies.rules.rule import MajorityRule, Rule
from strategies.rules.sorting import sorted_columns
from strategies.updates import Updates


class TrimmedMean(Rule):
    """Drops `max(1, floor(trim × voters))` values from each end, unless `trim` is 0.

    Every voter counts once, so a lie about its number of examples gains a client nothing.
    """

    coordinatewise = True

    def __init__(self, trim: float = 0.2) -> None:
        if not 0 <= trim < 0.5:
            raise ValueError(f"trim = {trim}: must be at least 0 and below 0.5")
        self.trim = trim

    @property
    def least_voters(self) -> int:
        return 3 if self.trim else 1

    def tolerates(self, voters: int) -> int:
        # Rounded first, since 0.29 × 100 is 28.999… in floating point.
        share = math.floor(round(self.trim * voters, 9))
        return min(max(1, share), (voters - 1) // 2) if self.trim else 0

    def combine(self, updates: Updates) -> Tensor:
        return _middle_mean(updates.matrix, self.tolerates(len(updates)))


class Median(MajorityRule):
    """Each coordinate's median."""

    coordinatewise = True

    def combine(self, updates: Updates) -> Tensor:
        return median(updates.matrix)


def median(matrix: Matrix) -> Tensor:
    """Each column's median: the mean of the middle two, of an even number."""
    return _middle_mean(matrix, (matrix.rows - 1) // 2)


def _middle_mean(matrix: Matrix, cut: int) -> Tensor:
    middle = slice(cut, matrix.rows - cut)
    return matrix.reduce_columns(lambda tile: sorted_columns(tile)[middle].mean(0))
