"""FedAvg's rule (McMahan et al. 2017)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.rules.rule import Rule
from strategies.updates import Sender, Updates


class Mean(Rule):
    """The mean weighted by example counts, each capped at `cap`. A cap of 1 weighs all alike.

    It is linear, so rounds accumulate it as updates arrive and never hold the cohort.
    """

    coordinatewise = True

    def __init__(self, cap: float | None = None) -> None:
        if cap is not None and not cap > 0:
            raise ValueError(f"max_weight = {cap}: must be above 0")
        self.cap = math.inf if cap is None else cap

    def weights(self, senders: Sequence[Sender]) -> Tensor:
        """Each sender's weight, in float64."""
        return torch.tensor([min(s.count, self.cap) for s in senders], dtype=torch.float64)

    def combine(self, updates: Updates) -> Tensor:
        weights = self.weights(updates.senders)
        return updates.matrix.weighted_sum(weights / weights.sum())
