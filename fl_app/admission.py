"""Who trains in a round, and what that costs in privacy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fl_app import sampling
from fl_app.config import RunConfig
from strategies.privacy.central import CentralPrivacy


@dataclass(frozen=True)
class Cohort:
    """A round's clients, as positions in the roster."""

    members: Sequence[int]
    noise: Mapping[str, float] = field(default_factory=dict)
    """Under `local` and `record`, each one's noise multiplier."""


class Admission:
    """Samples from the seed, at no cost. Each privacy mode has its own, which keeps a budget."""

    central: CentralPrivacy | None = None
    """The mechanism that the server applies, if any."""
    noise_multiplier: float | None = None
    """The noise, where it is the same for all."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @property
    def epsilon(self) -> float | None:
        """What has been spent."""
        return None

    @property
    def charges(self) -> int:
        """How many rounds have been paid for."""
        return 0

    def spent(self, roster: Sequence[str]) -> bool:
        """Whether the budget forbids another round."""
        return False

    def admit(self, roster: Sequence[str], round_number: int) -> Cohort:
        """Choose a round's clients. Its cost is on disk when this returns."""
        size = sampling.cohort_size(len(roster), self.config.fraction_train)
        return Cohort(
            sampling.sample(len(roster), size, ("cohort", self.config.seed, round_number))
        )
