"""Krum and Multi-Krum (Blanchard et al. 2017)."""

import torch
from torch import Tensor

from strategies.rules.rule import Allowance, AllowanceRule
from strategies.updates import Updates


class MultiKrum(AllowanceRule):
    """Averages the `select` updates that lie closest to their neighbours; Krum selects one.

    Unless `select` is given, all but the attackers are selected. It needs `2f + 3` voters.
    """

    def __init__(self, attackers: int | None = None, select: int | None = None) -> None:
        if select is not None and select < 1:
            raise ValueError(f"select = {select}: must be at least 1")
        self.allowance, self.select = Allowance(attackers, per_attacker=2, spare=3), select

    def combine(self, updates: Updates) -> Tensor:
        attackers = self.tolerates(len(updates))
        honest = len(updates) - attackers
        # Selecting more than the honest would average an attacker in.
        count = min(self.select or honest, honest)
        scores = krum_scores(ranked_distances(updates.matrix.gram()).values, attackers)
        weights = torch.zeros_like(scores)
        weights[scores.argsort(stable=True)[:count]] = 1 / count
        return updates.matrix.weighted_sum(weights)


def ranked_distances(gram: Tensor) -> torch.return_types.sort:
    """Each row's squared distances to all the rows, nearest first, and which rows those are."""
    squares = gram.diagonal()
    distances = squares[:, None] + squares - (gram + gram.T)
    # Below every distance, so that a row comes first among its own copies.
    distances = distances.nan_to_num(nan=torch.inf).clamp(min=0).fill_diagonal_(-1)
    return distances.sort(dim=1, stable=True)


def krum_scores(ranked: Tensor, attackers: int) -> Tensor:
    """Each row's summed squared distance to its `n − f − 2` nearest others."""
    neighbours = max(1, len(ranked) - attackers - 2)
    return ranked[:, 1 : neighbours + 1].sum(1)
