"""A canary audit through the real round loop (after Nasr et al. 2023).

Under a linear loss, rounds are independent trials of one round's mechanism. A threshold on θ's
step tells two neighbouring worlds apart, and its error rates give a lower bound on ε.
"""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import beta, norm

from fl_app.training import per_example
from strategies import intake
from strategies.privacy import local
from strategies.privacy.noise import Noise

TRIALS, DELTA = 150, 1e-5
CANARY = 1000
WORLDS = {
    "central": ([[0], []], [[0], [CANARY]]),  # A client more.
    "local": ([[-CANARY]], [[CANARY]]),  # Any other data.
    "record": ([[0, 0]], [[0, CANARY]]),  # An example that counts for nothing, or all it can.
}


def audit(run, scalar, mode):
    """The empirical ε of one round, and the claimed one."""
    noise = 2 if mode == "local" else 1
    steps = []
    for seed, world in enumerate(WORLDS[mode]):
        history = run(
            scalar("Linear", *world),
            f"privacy.mode={mode} privacy.noise-multiplier={noise} privacy.clip=1 seed={seed}",
            f"privacy.reproducible-noise=true num-server-rounds={TRIALS} train.learning-rate=1",
        ).history
        steps.append(np.diff([1] + [record.metrics["theta"] for record in history]))
    # Halfway between the two worlds' steps, if the mechanism is as claimed.
    threshold = 0 if mode == "local" else -0.25
    errors = (steps[0] < threshold).sum(), (steps[1] >= threshold).sum()
    shift = -sum(norm.ppf(beta.ppf(0.975, count + 1, TRIALS - count)) for count in errors)

    def excess(epsilon):  # The Gaussian mechanism's δ (Balle and Wang 2018).
        low, high = -epsilon / shift - shift / 2, -epsilon / shift + shift / 2
        return norm.cdf(high) - np.exp(epsilon) * norm.cdf(low) - DELTA

    return brentq(excess, 0, 100), history[0].epsilon


@pytest.mark.parametrize("mode", WORLDS)
def test_the_audit_finds_most_of_the_claimed_epsilon_and_no_more(run, scalar, mode):
    found, claimed = audit(run, scalar, mode)
    assert claimed / 4 < found < claimed


@pytest.mark.parametrize("mode", WORLDS)
def test_the_audit_catches_too_little_noise(run, scalar, mode, monkeypatch):
    add = Noise.add
    monkeypatch.setattr(Noise, "add", lambda s, v, size, *key: add(s, v, size / 2, *key))
    found, claimed = audit(run, scalar, mode)
    assert found > claimed


@pytest.mark.parametrize("mode", WORLDS)
def test_the_audit_catches_missing_clipping(run, scalar, mode, monkeypatch):
    for module in (intake, local, per_example):
        monkeypatch.setattr(module, "clip_factors", lambda norms, _: torch.ones_like(norms))
    found, claimed = audit(run, scalar, mode)
    assert found > claimed
