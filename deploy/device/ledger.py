"""The device's own count of its privacy spending, which trusts nothing that the server says."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import dp_accounting
from pydantic import BaseModel

from deploy.device.policy import Policy
from deploy.storage import Stored
from fl_app.config.schema import PrivacyConfig
from fl_app.messaging.refusal import Refusal
from strategies.privacy.accountant import Mechanism, epsilon

# The server sizes the accountant's grid for the whole run, and we for the steps so far.
_GRID_SLACK = 1.01


class Spend(BaseModel, frozen=True):
    """The uses of one mechanism in one run."""

    run: str
    mechanism: Mechanism
    steps: int


class Ledger(Stored):
    """Every `local` and `record` round of a device's life, with or without a policy."""

    spends: tuple[Spend, ...] = ()

    def epsilon(self, delta: float, run: str | None = None) -> float:
        """What was spent in one run, or in all."""
        return _composed((spend for spend in self.spends if run in (None, spend.run)), delta)

    def plus(self, new: Spend) -> "Ledger":
        """The ledger with one more round."""
        steps = Counter({(spend.run, spend.mechanism): spend.steps for spend in self.spends})
        steps[new.run, new.mechanism] += new.steps
        return Ledger(
            spends=tuple(Spend(run=r, mechanism=m, steps=n) for (r, m), n in steps.items())
        )


def charge(path: Path, spend: Spend, signed: PrivacyConfig, policy: Policy) -> None:
    """Put a round on disk before it is trained, or refuse it if it would pass a limit."""
    ledger = Ledger.read_or_default(path).plus(spend)
    if signed.epsilon and ledger.epsilon(signed.delta, spend.run) > signed.epsilon * _GRID_SLACK:
        raise Refusal(f"the round would pass the run's own privacy.epsilon = {signed.epsilon:g}")
    for name, limit, run in (
        ("limit for one run", policy.max_epsilon, spend.run),
        ("lifetime budget", policy.budget, None),
    ):
        if limit and not (spent := ledger.epsilon(policy.delta, run)) <= limit:
            raise Refusal(
                f"the round would take ε to {spent:.4g}, past the device owner's {name}, {limit:g}"
            )
    ledger.write(path)


def _composed(spends: Iterable[Spend], delta: float) -> float:
    steps: Counter[Mechanism] = Counter()
    for spend in spends:
        steps[spend.mechanism] += spend.steps
    if len(steps) <= 1:
        return sum(epsilon(mechanism, count, delta) for mechanism, count in steps.items())
    # Gaussians are exactly one Gaussian, and sampling only lowers ε.
    merged = sum(count / mechanism.multiplier**2 for mechanism, count in steps.items()) ** -0.5
    renyi = dp_accounting.rdp.RdpAccountant()
    for mechanism, count in steps.items():
        gaussian = dp_accounting.GaussianDpEvent(mechanism.multiplier)
        renyi.compose(dp_accounting.PoissonSampledDpEvent(mechanism.rate, gaussian), count)
    return min(epsilon(Mechanism(merged), 1, delta), float(renyi.get_epsilon(delta)))
