"""ε for repeated, Poisson-sampled Gaussian mechanisms, from dp-accounting.

This module does no accounting of its own. It picks the library's tightest method that is quick
and trustworthy for the input, and every one of them gives an upper bound.
"""

import logging
import math
from dataclasses import dataclass
from functools import lru_cache

import dp_accounting
import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld
from scipy.optimize import brentq

MULTIPLIER_RANGE = (1e-3, 1e7)
WEAK_EPSILON = 20.0
"""Above this, an observer's odds may shift by e²⁰: the guarantee means nothing in practice."""

# The library's defaults stop at 1,024, which is too low for a tiny ε or δ.
_RDP_ORDERS = [1 + x / 10 for x in range(1, 100, 3)] + [round(11 * 1.2**x) for x in range(33)]
# A grid of ε / (this × √steps) keeps the loss distribution within 0.1% of its limit.
_FINENESS = 100
_MOST_GRID_POINTS = 100_000
_MOST_COMPOSED_POINTS = 300_000
# The distribution's Fourier transforms round at about 1e-15, a step: far below δ, or not used.
_LEAST_DELTA_A_STEP = 1e-14
_MOST_STEPS = 10**7
_BLOCK_STEPS = 4096
# A Rényi divergence is the logarithm of a sum near 1. One that rounds to zero would give ε = 0.
_RENYI_ROUNDING = 1e-14

# The library warns about each Rényi order that it leaves out, which only loosens its bound.
logging.getLogger("absl").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Mechanism:
    """Gaussian noise of `multiplier` times the sensitivity, on a Poisson sample at `rate`."""

    multiplier: float
    rate: float = 1.0


@lru_cache(maxsize=1 << 14)
def epsilon(mechanism: Mechanism, steps: int, delta: float) -> float:
    """The ε of `steps` uses of a mechanism."""
    return Accountant(mechanism, steps, delta).epsilon(steps) if steps else 0.0


@lru_cache(maxsize=1 << 10)
def calibrate(target: float, rate: float, steps: int, delta: float) -> float:
    """The multiplier that spends just under `target` in `steps`.

    Raises:
        ValueError: if no multiplier in `MULTIPLIER_RANGE` is enough.
    """

    def excess(log_multiplier: float) -> float:
        spent = epsilon(Mechanism(math.exp(log_multiplier), rate), steps, delta)
        return math.log(max(spent, 1e-12) / (target * 0.9995))

    # Sampling only lowers ε, so the exact answer without it is an upper end to search from.
    least, most = (math.log(end) for end in MULTIPLIER_RANGE)
    unsampled = dp_accounting.get_sigma_gaussian(target * 0.999, delta) * math.sqrt(steps)
    high = min(max(math.log(unsampled), least), most)
    if excess(high) > 0:
        raise ValueError(f"ε = {target:g} cannot be reached at δ = {delta:g} in {steps} steps")
    low = max(least, high + math.log(rate) - 0.1)
    while excess(low) < 0:
        if low == least:
            return math.exp(least)
        high, low = low, max(least, low - 1)
    found: float = brentq(excess, low, high, xtol=5e-5)
    while epsilon(Mechanism(math.exp(found), rate), steps, delta) > target:
        found += 1e-3
    return math.exp(found)


class Accountant:
    """The ε of one mechanism as its steps add up. Made for about `horizon` of them."""

    def __init__(self, mechanism: Mechanism, horizon: int, delta: float) -> None:
        self.mechanism, self.delta = mechanism, delta
        self._divergences = self._step = self._composed = None
        self._steps = 0
        self._strides: dict[int, pld.PrivacyLossDistribution] = {}
        """The distributions of one step and of the first number asked for, which is a round's."""
        if mechanism.rate == 1 or mechanism.multiplier == 0:
            return
        renyi = dp_accounting.rdp.RdpAccountant(_RDP_ORDERS)
        gaussian = dp_accounting.GaussianDpEvent(mechanism.multiplier)
        renyi.compose(dp_accounting.PoissonSampledDpEvent(mechanism.rate, gaussian))
        self._divergences = np.maximum(renyi.rdp, 0) + _RENYI_ROUNDING
        rough = self._closed_form_or_renyi(horizon)
        if rough and horizon <= min(_MOST_STEPS, delta / _LEAST_DELTA_A_STEP):
            # One step's losses span about this much; a coarser grid only loosens the bound.
            span = (10 + 0.5 / mechanism.multiplier) / mechanism.multiplier
            span = min(span, mechanism.rate * math.expm1(min(span, 50)))
            grid = max(rough / (_FINENESS * math.sqrt(horizon)), span / _MOST_GRID_POINTS)
            # And all the steps' losses span about 16 of their standard deviations.
            spread = 16 * math.sqrt(2 * horizon * min(self._divergences / _RDP_ORDERS))
            grid = max(grid, spread / _MOST_COMPOSED_POINTS)
            if 1e-9 < grid < 50:
                self._step = pld.from_gaussian_mechanism(
                    mechanism.multiplier,
                    sampling_prob=mechanism.rate,
                    value_discretization_interval=grid,
                )

    def epsilon(self, steps: int) -> float:
        """ε after so many steps. Asking for one step or one round more each time is cheap."""
        if steps == 0:
            return 0.0
        if self.mechanism.multiplier == 0:
            return math.inf
        bound = self._closed_form_or_renyi(steps)
        if self._step is None:
            return bound
        if self._composed is not None and steps - self._steps in self._strides:
            self._composed = self._composed.compose(self._strides[steps - self._steps])
        elif steps != self._steps:
            self._composed = _repeated(self._step, steps)
            self._strides = self._strides or {1: self._step, steps: self._composed}
        self._steps = steps
        assert self._composed is not None
        with np.errstate(over="ignore"):  # Past ε = 709 it gives infinity, and the bound stands.
            return min(bound, float(self._composed.get_epsilon_for_delta(self.delta)))

    def _closed_form_or_renyi(self, steps: int) -> float:
        renyi = math.inf
        if self._divergences is not None:
            divergences = self._divergences * steps
            renyi = float(
                dp_accounting.rdp.compute_epsilon(_RDP_ORDERS, divergences, self.delta)[0]
            )
        # Without sampling, the steps are exactly one Gaussian mechanism with less noise.
        merged = self.mechanism.multiplier / math.sqrt(steps)
        if renyi < 0.5 / merged**2:  # Its mean loss: no use then in its ε, which is slow to find.
            return renyi
        with np.errstate(all="ignore"):
            return min(renyi, float(dp_accounting.get_epsilon_gaussian(merged, self.delta)))


def _repeated(step: pld.PrivacyLossDistribution, times: int) -> pld.PrivacyLossDistribution:
    # In one go, the library would raise a whole number to the power of `times`, for minutes.
    blocks, rest = divmod(times, _BLOCK_STEPS)
    if blocks < 2:
        return step.self_compose(times)
    whole = step.self_compose(_BLOCK_STEPS).self_compose(blocks)
    return whole.compose(step.self_compose(rest)) if rest else whole
