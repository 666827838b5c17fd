"""Mixing updates before a robust rule, so that honest but unlike clients look more alike."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from strategies import randomness
from strategies.matrix import Matrix
from strategies.rules.krum import ranked_distances
from strategies.rules.rule import Allowance, Rule
from strategies.updates import Sender, Updates


class _Mixed(Matrix):
    """`shares @ source`. Sums and inner products follow from the source's, with nothing mixed."""

    def __init__(self, source: Matrix, shares: Tensor, source_gram: Tensor | None = None) -> None:
        super().__init__(len(shares), source.width, source.dtype, source.device)
        self.source, self.shares, self.source_gram = source, shares, source_gram
        mixer = shares.to(self.device, self.dtype)
        self._mixer = mixer.to_sparse() if 16 * mixer.count_nonzero() < mixer.numel() else mixer

    def columns(self, start: int, stop: int) -> Tensor:
        return self._mixer @ self.source.columns(start, stop)

    def select(self, rows: Sequence[int]) -> Matrix:
        return _Mixed(self.source, self.shares[list(rows)], self.source_gram)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return self.source.weighted_sum(weights.to(self.shares) @ self.shares)

    def gram(self) -> Tensor:
        gram = self.source.gram() if self.source_gram is None else self.source_gram
        return self.shares @ gram.nan_to_num() @ self.shares.T


class _Mixing(Rule):
    """Gives `rule` the means of groups of updates."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule

    @abstractmethod
    def _mix(self, matrix: Matrix) -> Matrix: ...

    def combine(self, updates: Updates) -> Tensor:
        mixed = self._mix(updates.matrix)
        senders = tuple(Sender(f"group-{index}", 1) for index in range(mixed.rows))
        self.rule.state = dict(self.state)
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

    def _mix(self, matrix: Matrix) -> Matrix:
        key = "buckets", self.seed, int(self.state.get("draws", 0))
        buckets = torch.from_numpy(randomness.permutation(matrix.rows, *key)) // self.size
        members = (buckets == torch.arange(int(buckets.max()) + 1)[:, None]).double()
        return _Mixed(matrix, members / members.sum(1, keepdim=True))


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

    def _mix(self, matrix: Matrix) -> Matrix:
        gram, count = matrix.gram(), matrix.rows - self.allowance.among(matrix.rows)
        nearest = ranked_distances(gram).indices[:, :count]
        return _Mixed(matrix, torch.zeros_like(gram).scatter_(1, nearest, 1 / count), gram)
