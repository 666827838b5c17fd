"""Dropout whose masks are a hash of the job's key, the step and the place in the model.

A generator's stream would make a client's masks depend on who trains beside it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from simulation.cohort.interception import Function, Interception
from strategies import randomness

FUNCTIONS = (F.dropout, F.dropout2d)


def seeds(keys: Sequence[tuple[object, ...]], steps: int) -> Tensor:
    """An int32 seed for each step and key."""
    first = torch.tensor([randomness.integer("dropout", *key) for key in keys]).int()
    return _mix(first + _mix(torch.arange(steps, dtype=torch.int32))[:, None])


def mask_shape(function: Function, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of the mask that one of `FUNCTIONS` draws for a batch."""
    return tuple(shape) if function is F.dropout else (*shape[:2], *[1] * len(shape[2:]))


def mask(seed: Tensor, site: int, shape: Sequence[int], rate: float, like: Tensor) -> Tensor:
    """The factors `[*seed.shape, *shape]` of a step's dropout number `site`."""
    places = torch.arange(math.prod(shape), dtype=torch.int32, device=like.device)
    bits = _mix(_mix(_mix(places) + site) ^ seed[..., None])
    kept = (bits >> 1) >= round((rate - 0.5) * 2**31)
    return kept.to(like.dtype).mul_(1 / (1 - rate) if rate < 1 else 0).view(*seed.shape, *shape)


class KeyedDropout(Interception):
    """Within this context, a module's dropout takes its masks from `seed`."""

    def __init__(self, seed: Tensor) -> None:
        super().__init__()
        self.seed, self.sites = seed, 0

    def call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func not in FUNCTIONS or not kwargs["training"] or not kwargs["p"]:
            return func(*args, **kwargs)
        (batch,) = args
        factors = mask(self.seed, self.sites, mask_shape(func, batch.shape), kwargs["p"], batch)
        self.sites += 1
        return batch.mul_(factors) if kwargs["inplace"] else batch * factors


def _mix(bits: Tensor) -> Tensor:
    # MurmurHash3's finaliser. The masks make the shifts of signed integers logical ones.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return bits ^ ((bits >> 16) & 0xFFFF)
