"""Client-level privacy at a trusted server (McMahan et al. 2018; Andrew et al. 2021)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from strategies.privacy.noise import Noise
from strategies.stage import Stage

FIRST_CLIP = 0.1
CLIP_RANGE = (1e-4, 10.0)
"""An adaptive bound stays within this public range, however the noisy count behaves."""
COUNT_SHARE = 0.05
"""The share of each round's budget (of 1/z²) that an adaptive bound's count takes."""
_QUANTILE = 0.5
_CLIP_RATE = 0.2


class CentralPrivacy(Stage):
    """Poisson sampling, a bound on each update, and one Gaussian draw on their sum.

    A round is one Poisson-sampled Gaussian mechanism with `noise_multiplier`, for adding or
    removing a client. Without a `clip`, the bound follows the median norm.
    """

    def __init__(
        self,
        noise_multiplier: float,
        sample_rate: float,
        population: int,
        clip: float | None = None,
        noise: Noise | None = None,
    ) -> None:
        self.noise_multiplier, self.sample_rate = noise_multiplier, sample_rate
        self.fixed_clip, self.noise = clip, noise or Noise()
        # Public, and fixed: dividing by the number of replies would tell that number.
        self.denominator = sample_rate * population

    @property
    def clip(self) -> float:
        """The bound of the coming round."""
        return self.fixed_clip or float(self.state.get("clip", FIRST_CLIP))

    def sample(self, clients: int, round_number: int) -> list[int]:
        """A secret cohort, as positions among `clients`."""
        return self.noise.poisson_sample(clients, self.sample_rate, "cohort", round_number)

    def release(self, total: Tensor, norms: Sequence[float], round_number: int) -> Tensor:
        """The noisy mean, from the sum of updates that were each clipped to `clip`."""
        clip, multiplier = self.clip, self.noise_multiplier
        if self.fixed_clip is None:
            multiplier /= math.sqrt(1 - COUNT_SHARE)
            self._adapt(norms, round_number)
        noisy = total.clone()
        self.noise.add(noisy, multiplier * clip, "sum", round_number)
        return noisy.div_(self.denominator)

    def _adapt(self, norms: Sequence[float], round_number: int) -> None:
        # Each voter adds ±1/2 and an absent client nothing, so the count's sensitivity is 1/2.
        clip = self.clip
        count = sum(0.5 if norm <= clip else -0.5 for norm in norms)
        deviation = self.noise_multiplier / (2 * math.sqrt(COUNT_SHARE))
        count += deviation * float(self.noise.stream("count", round_number).normals(1)[0])
        unclipped = 0.5 + count / self.denominator
        # In a small cohort the count is mostly noise: move slowly then, or the bound would wander.
        rate = (
            _CLIP_RATE * min(1.0, 0.25 * self.denominator / deviation) if deviation else _CLIP_RATE
        )
        low, high = CLIP_RANGE
        # More clients than the public population would give a share far outside [0, 1].
        change = min(max(-rate * (unclipped - _QUANTILE), -_CLIP_RATE), _CLIP_RATE)
        moved = min(max(clip * math.exp(change), low), high)
        self.state = {"clip": torch.tensor(moved, dtype=torch.float64)}
