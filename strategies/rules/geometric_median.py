"""The geometric median, by smoothed Weiszfeld iterations (Pillutla et al. 2022)."""

import torch
from torch import Tensor

from strategies.rules.rule import MajorityRule
from strategies.updates import Updates

_MOST_STEPS = 500
_TOLERANCE = 1e-9
# Distances are floored at this share of their median, so that a point on the estimate is finite.
_SMOOTHING = 1e-6


class GeometricMedian(MajorityRule):
    """The point with the least summed distance to the updates."""

    def combine(self, updates: Updates) -> Tensor:
        # The estimate is always a mix of the updates, so the iterations need only their inner
        # products, and the updates themselves are read twice in all.
        gram = updates.matrix.gram().nan_to_num()
        squares = gram.diagonal()
        weights = torch.zeros_like(squares)
        weights[squares.argsort(stable=True)[: len(updates) // 2 + 1]] = 1
        weights /= weights.sum()
        for _ in range(_MOST_STEPS):
            products = gram @ weights
            distances = (squares - 2 * products + weights @ products).clamp(min=0).sqrt()
            floor = _SMOOTHING * float(distances.median())
            if not floor:  # Most of the updates are the estimate itself.
                break
            previous, weights = weights, 1 / distances.clamp(min=floor)
            weights /= weights.sum()
            if (weights - previous).abs().max() < _TOLERANCE:
                break
        return updates.matrix.weighted_sum(weights)
