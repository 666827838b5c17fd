"""Mixing updates before a robust rule, so that honest but unlike clients look more alike."""

import math
from abc import abstractmethod

import torch
from torch import Tensor

from strategies import randomness
from strategies.matrix import Mapped
from strategies.rules.krum import squared_distances
from strategies.rules.rule import Allowance, Rule
from strategies.updates import Sender, Updates


class _Mixing(Rule):
    """Gives `rule` the means of groups of updates."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    @abstractmethod
    def _groups(self, updates: Updates) -> Tensor:
        """`[groups, voters]`, true where a voter is in a group."""

    def combine(self, updates: Updates) -> Tensor:
        matrix, groups = updates.matrix, self._groups(updates).double()
        shares = (groups / groups.sum(1, keepdim=True)).to(matrix.device, matrix.dtype)
        mixed = Mapped(matrix, len(shares), lambda block: shares @ block)
        senders = tuple(Sender(f"group-{index}", 1) for index in range(len(shares)))
        self.rule.state = self.state
        result = self.rule.combine(Updates(senders, mixed))
        self.state = self.rule.state
        return result


class Bucketing(_Mixing):
    """Random buckets of `size` updates (Karimireddy et al. 2022).

    One attacker spoils its bucket, so the share of attackers that `rule` bears falls by `size`.
    """

    def __init__(self, rule: Rule, size: int = 2, seed: int = 0) -> None:
        if size < 1:
            raise ValueError(f"size = {size}: must be at least 1")
        super().__init__(rule)
        self.size, self.seed = size, seed

    @property
    def least_voters(self) -> int:
        return (self.rule.least_voters - 1) * self.size + 1

    def tolerates(self, voters: int) -> int:
        return self.rule.tolerates(math.ceil(voters / self.size))

    def combine(self, updates: Updates) -> Tensor:
        draws = self.state.get("draws", torch.tensor(0))
        result = super().combine(updates)
        self.state = {**self.state, "draws": draws + 1}
        return result

    def _groups(self, updates: Updates) -> Tensor:
        key = "buckets", self.seed, int(self.state.get("draws", 0))
        buckets = torch.from_numpy(randomness.permutation(len(updates), *key)) // self.size
        return buckets == torch.arange(int(buckets.max()) + 1)[:, None]


class NearestMixing(_Mixing):
    """Replaces each update by the mean of its `n − f` nearest (Allouah et al. 2023)."""

    def __init__(self, rule: Rule, attackers: int | None = None) -> None:
        super().__init__(rule)
        self.allowance = Allowance(attackers, per_attacker=2, spare=1)

    @property
    def least_voters(self) -> int:
        return max(self.rule.least_voters, self.allowance.least_voters)

    def tolerates(self, voters: int) -> int:
        return min(self.rule.tolerates(voters), self.allowance.among(voters))

    def _groups(self, updates: Updates) -> Tensor:
        ranks = squared_distances(updates.matrix).argsort(dim=1, stable=True).argsort(dim=1)
        return ranks < len(updates) - self.allowance.among(len(updates))
