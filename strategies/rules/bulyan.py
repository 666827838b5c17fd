"""Bulyan (El Mhamdi et al. 2018)."""

import torch
from torch import Tensor

from strategies.rules.krum import krum_scores, ranked_distances
from strategies.rules.rule import Allowance, AllowanceRule
from strategies.rules.sorting import sorted_columns
from strategies.updates import Updates


class Bulyan(AllowanceRule):
    """Picks `n − 2f` updates by repeated Krum, then averages the `n − 4f` values nearest each
    coordinate's median. It needs `4f + 3` voters."""

    def __init__(self, attackers: int | None = None) -> None:
        self.allowance = Allowance(attackers, per_attacker=4, spare=3)

    def combine(self, updates: Updates) -> Tensor:
        attackers = self.tolerates(len(updates))
        ranked, others = ranked_distances(updates.matrix.gram())
        remaining, picked = list(range(len(updates))), []
        while len(remaining) > 2 * attackers:
            best = int(krum_scores(ranked, attackers).argmin())
            picked.append(remaining.pop(best))
            # Striking the pick out leaves every row in order, so nothing is sorted again.
            left = (others != picked[-1]).numpy()
            left[best] = False
            shape = len(remaining), len(remaining)
            ranked, others = (
                torch.from_numpy(table.numpy()[left].reshape(shape)) for table in (ranked, others)
            )
        keep = len(picked) - 2 * attackers
        chosen = updates.matrix.select(sorted(picked))
        return chosen.reduce_columns(lambda tile: _mean_near_median(tile, keep))


def _mean_near_median(block: Tensor, keep: int) -> Tensor:
    ranked, rows = sorted_columns(block), len(block)
    median = (ranked[(rows - 1) // 2] + ranked[rows // 2]) / 2
    # The nearest values are a run of the sorted column, which starts past every value that is
    # further from the median than the one `keep` places above it.
    first = (median - ranked[: rows - keep] > ranked[keep:] - median).sum(0)
    return ranked.gather(0, first + torch.arange(keep, device=block.device)[:, None]).mean(0)
