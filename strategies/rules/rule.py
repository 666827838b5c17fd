"""The interface of a combining rule."""

from abc import ABC, abstractmethod

from torch import Tensor

from strategies.stage import Stage
from strategies.updates import Updates


class Rule(Stage, ABC):
    """Turns the updates of a round's voters into one update. A subclass needs only `combine`.

    Empty and malformed replies never reach a rule, and its rows are in a fixed order. Only `Mean`
    has the bounded sensitivity that central privacy needs.
    """

    coordinatewise: bool = False
    """Whether it treats each coordinate alone. If not, it sees only the trained parameters, whose
    distances mean something, and buffers take their median."""

    @property
    def least_voters(self) -> int:
        """With fewer voters than this, the round is skipped."""
        return 1

    def tolerates(self, voters: int) -> int:
        """How many of so many voters may attack without taking the result where they like."""
        return 0

    @abstractmethod
    def combine(self, updates: Updates) -> Tensor:
        """One flat update, as long as a row of `updates.values`."""


class MajorityRule(Rule):
    """A rule that holds while the honest are a majority."""

    @property
    def least_voters(self) -> int:
        return 3

    def tolerates(self, voters: int) -> int:
        return (voters - 1) // 2


class Allowance:
    """How many attackers a rule allows for, given that it needs `per_attacker × f + spare` voters.

    Unless `attackers` is given, that is a fifth of the voters: at least one, and at most as many
    as the rule can bear.
    """

    def __init__(self, attackers: int | None, *, per_attacker: int, spare: int) -> None:
        if attackers is not None and attackers < 0:
            raise ValueError(f"attackers = {attackers}: must be at least 0")
        self.attackers, self.per_attacker, self.spare = attackers, per_attacker, spare

    @property
    def least_voters(self) -> int:
        return self.per_attacker * (1 if self.attackers is None else self.attackers) + self.spare

    def among(self, voters: int) -> int:
        if self.attackers is not None:
            return self.attackers
        return max(1, min(voters // 5, (voters - self.spare) // self.per_attacker))


class AllowanceRule(Rule):
    """A rule that is told how many attackers to allow for."""

    allowance: Allowance

    @property
    def least_voters(self) -> int:
        return self.allowance.least_voters

    def tolerates(self, voters: int) -> int:
        return self.allowance.among(voters)
