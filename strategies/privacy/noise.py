"""The randomness that privacy rests on."""

import secrets
from dataclasses import dataclass

import numpy as np
import torch
from randomgen import AESCounter
from torch import Tensor

from strategies import randomness


@dataclass(frozen=True)
class Noise:
    """AES in counter mode, keyed afresh by the operating system for each draw.

    No key is kept, so there is nothing to save, leak or share between forked processes. With a
    `seed`, draws follow from it and from their `key`: reproducible, and not private.
    """

    seed: int | None = None

    def generator(self, *key: object) -> np.random.Generator:
        """A generator for one purpose."""
        if self.seed is None:
            return np.random.Generator(AESCounter(key=secrets.randbits(128)))
        return np.random.Generator(AESCounter(key=randomness.integer("noise", self.seed, *key)))

    def added(self, value: Tensor, deviation: float, *key: object) -> Tensor:
        """`value` plus Gaussian noise.

        The sum is made in float64 and then rounded, which for float32 drops the low bits where
        floating-point noise is known to leak.
        """
        noise = torch.from_numpy(self.generator(*key).standard_normal(tuple(value.shape)))
        return noise.to(value.device).mul_(deviation).add_(value).to(value.dtype)

    def poisson_sample(self, size: int, rate: float, *key: object) -> list[int]:
        """Each of `range(size)` independently with chance `rate`. The cost follows the result."""
        generator = self.generator(*key)
        chosen = generator.choice(size, generator.binomial(size, rate), replace=False)
        return sorted(chosen.tolist())
