"""ε for a noise, or the noise for an ε, before any training."""

import math

from fl_app.errors import ConfigError
from fl_app.privacy.modes import LOCAL_SENSITIVITY
from fl_app.records import Record
from strategies.privacy import accountant

_MOST_ROUNDS = 10**12


class Plan(Record):
    """A budget, and the noise that keeps to it."""

    mode: str
    epsilon: float
    noise_multiplier: float
    sample_rate: float
    rounds: int
    delta: float
    notes: list[str]


def plan(
    mode: str,
    epsilon: float | None,
    multiplier: float | None,
    rate: float,
    rounds: int,
    delta: float,
) -> Plan:
    """Find whichever of `epsilon` and `multiplier` is missing."""
    if (epsilon is None) == (multiplier is None):
        raise ConfigError("give either --epsilon or --noise-multiplier")
    limits = {
        "epsilon": (epsilon, 1e-3, 1e6),
        "noise-multiplier": (multiplier, *accountant.MULTIPLIER_RANGE),
        "sample-rate": (rate, 1e-9, 1),
        "rounds": (rounds, 1, _MOST_ROUNDS),
        "delta": (delta, 1e-30, 0.999),
    }
    for name, (value, least, most) in limits.items():
        if value is not None and not least <= value <= most:
            raise ConfigError(f"--{name} {value}: must be from {least:g} to {most:g}")
    notes, sensitivity = [], 1
    if mode == "local":
        notes = ["Sampling earns no credit under local: the server knows who took part."] * (
            rate < 1
        )
        rate, sensitivity = 1.0, LOCAL_SENSITIVITY
    multiplier = multiplier or sensitivity * calibrated(epsilon or math.inf, rate, rounds, delta)
    spent = accountant.epsilon(accountant.Mechanism(multiplier / sensitivity, rate), rounds, delta)
    return Plan(
        mode=mode,
        epsilon=spent,
        noise_multiplier=multiplier,
        sample_rate=rate,
        rounds=rounds,
        delta=delta,
        notes=notes + weaknesses(spent, delta),
    )


def calibrated(epsilon: float, rate: float, steps: int, delta: float) -> float:
    """The noise, over the sensitivity, that spends just under `epsilon` in `steps`."""
    try:
        return accountant.calibrate(epsilon, rate, steps, delta)
    except ValueError as error:
        raise ConfigError(f"{error}; raise epsilon or delta, or run less") from None


def weaknesses(epsilon: float, delta: float) -> list[str]:
    """Why a guarantee is worth nothing in practice, if so."""
    notes = []
    if epsilon > accountant.WEAK_EPSILON:
        notes.append(f"ε = {epsilon:,.2f} gives no real protection; add noise, or run less.")
    if delta >= 0.01:
        notes.append(f"δ = {delta:g} gives no real protection: it is the chance that ε fails.")
    return notes
