"""Bounding norms."""

import torch
from torch import Tensor

# Norms and products are rounded, by about 1e-6: aim this far inside, so that the bound is true.
_MARGIN = 1 - 4e-6


def clip_factors(norms: Tensor, bound: float) -> Tensor:
    """What scales each vector to at most `bound`: 1 if it is short, 0 if it is not finite."""
    factors = (bound * _MARGIN / norms).clamp(max=1).nan_to_num(nan=0)
    # A factor too small for float32 to hold precisely could round upwards.
    return torch.where(factors < torch.finfo(torch.float32).tiny, 0, factors)
