"""Centered clipping (Karimireddy et al. 2021)."""

import torch
from torch import Tensor

from strategies.rules.rule import MajorityRule
from strategies.updates import Updates

_STEPS = 3


class CenteredClipping(MajorityRule):
    """From the last round's result, moves by the mean of the updates' clipped differences from it.

    Unless `radius` is given, it is the median of those differences' norms, which needs no tuning.
    """

    def __init__(self, radius: float | None = None) -> None:
        if radius is not None and not radius > 0:
            raise ValueError(f"radius = {radius}: must be above 0")
        self.radius = radius

    def combine(self, updates: Updates) -> Tensor:
        matrix = updates.matrix
        centre = self.state.get("centre", torch.zeros(matrix.width, dtype=matrix.dtype))
        centre = centre.to(matrix.device)
        for _ in range(_STEPS):
            distances = matrix.norms(centre).cpu()
            radius = self.radius or float(distances.median())
            weights = torch.where(distances > radius, radius / distances, 1.0) / len(updates)
            centre = centre * (1 - float(weights.sum())) + matrix.weighted_sum(weights)
        self.state = {"centre": centre}
        return centre
