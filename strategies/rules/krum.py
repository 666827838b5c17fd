"""Krum and Multi-Krum (Blanchard et al. 2017)."""

import torch
from torch import Tensor

from strategies.matrix import Matrix
from strategies.rules.rule import Allowance, Rule
from strategies.updates import Updates


class MultiKrum(Rule):
    """Averages the `select` updates that lie closest to their neighbours; Krum selects one.

    Unless `select` is given, all but the attackers are selected. It needs `2f + 3` voters.
    """

    def __init__(self, attackers: int | None = None, select: int | None = None) -> None:
        if select is not None and select < 1:
            raise ValueError(f"select = {select}: must be at least 1")
        self.allowance, self.select = Allowance(attackers, per_attacker=2, spare=3), select

    @property
    def least_voters(self) -> int:
        return self.allowance.least_voters

    def tolerates(self, voters: int) -> int:
        return self.allowance.among(voters)

    def combine(self, updates: Updates) -> Tensor:
        attackers = self.tolerates(len(updates))
        honest = len(updates) - attackers
        # Selecting more than the honest would average an attacker in.
        count = min(self.select or honest, honest)
        ranking = krum_scores(squared_distances(updates.matrix), attackers).argsort(stable=True)
        chosen = updates.matrix.select(sorted(ranking[:count].tolist()))
        return chosen.weighted_sum(torch.full((count,), 1 / count, dtype=torch.float64))


def squared_distances(matrix: Matrix) -> Tensor:
    """Between every two rows, in float64."""
    gram = matrix.gram()
    squares = gram.diagonal()
    distances = squares[:, None] + squares - (gram + gram.T)
    return distances.nan_to_num(nan=torch.finfo(torch.float64).max).clamp(min=0)


def krum_scores(distances: Tensor, attackers: int) -> Tensor:
    """Each row's summed squared distance to its `n − f − 2` nearest others."""
    neighbours = max(1, len(distances) - attackers - 2)
    return distances.sort(1).values[:, 1 : neighbours + 1].sum(1)
