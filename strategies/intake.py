"""Admit, bound and reduce: the stages that can run wherever a batch of updates lies."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from strategies.privacy.clipping import clip_factors
from strategies.rules.mean import Mean
from strategies.scaffold import Scaffold
from strategies.updates import EMPTY, Rejection, Sender, Updates

NOT_FINITE = "NaN or Inf in the update"
TOO_LARGE = "the update is too large to add up"
_HEADROOM = 1e7
"""So many updates of the largest size that is let in still have a finite sum."""


@dataclass
class Tally:
    """What some clients add to a round. Under a linear rule it holds no row for each of them."""

    voters: list[Sender] = field(default_factory=list)
    left_out: list[Rejection] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    """The voters' norms before clipping, where they were measured."""
    total: Tensor | None = None
    """A linear rule's weighted sum."""
    control: Tensor | None = None
    """SCAFFOLD's sum."""
    kept: list[Updates] = field(default_factory=list)
    """The updates themselves, for a rule that needs the whole cohort."""

    @classmethod
    def merged(cls, tallies: Iterable["Tally"]) -> "Tally":
        """Add tallies in the order given, which fixes every bit of the sum."""
        whole = cls()
        for part in tallies:
            whole.voters += part.voters
            whole.left_out += part.left_out
            whole.norms += part.norms
            whole.kept += part.kept
            whole.total = _add(whole.total, part.total)
            whole.control = _add(whole.control, part.control)
        return whole


@dataclass(frozen=True)
class Intake:
    """One round's instructions for turning updates into a tally. It is sent to workers."""

    mean: Mean | None
    """The linear rule, or None to keep every update."""
    clip: float | None = None
    """Under central privacy, this round's bound on an update's norm."""
    scaffold: Scaffold | None = None
    measure: bool = False
    """Whether norms are wanted even where nothing else needs them."""

    def take_all(self, results: Iterable[Updates | Rejection], *, reused: bool = True) -> Tally:
        """Tally a trainer's results. If it `reused` their memory, kept updates are copied."""
        return Tally.merged(
            Tally(left_out=[result])
            if isinstance(result, Rejection)
            else self._take(result, reused)
            for result in results
        )

    def _take(self, updates: Updates, reused: bool) -> Tally:
        tally = Tally()
        updates = _keep(updates, [sender.count > 0 for sender in updates.senders], EMPTY, tally)
        if not updates:
            return tally
        if self.clip is None and not self.measure:
            if self.mean is None and updates.matrix.surely_finite():
                return _kept(tally, updates, reused)
            if self.mean:
                # A finite sum proves every row finite, so the usual case reads the updates once.
                total = updates.matrix.weighted_sum(self.mean.weights(updates.senders))
                if total.dot(total).isfinite():
                    return self._summed(tally, updates, total)
        norms = updates.matrix.norms().cpu()
        finite = norms.isfinite()
        updates, norms = _keep(updates, finite.tolist(), NOT_FINITE, tally), norms[finite]
        if self.mean and self.clip is None:
            # Or one client could overflow the sum, and so stop every round that it is in.
            limit = torch.finfo(updates.matrix.dtype).max / _HEADROOM
            small = norms * self.mean.weights(updates.senders) < limit
            updates, norms = _keep(updates, small.tolist(), TOO_LARGE, tally), norms[small]
        if not updates:
            return tally
        tally.norms = norms.tolist()
        if self.mean is None:
            return _kept(tally, updates, reused)
        weights = self.mean.weights(updates.senders)
        if self.clip is not None:
            weights *= clip_factors(norms, self.clip)
        return self._summed(tally, updates, updates.matrix.weighted_sum(weights))

    def _summed(self, tally: Tally, updates: Updates, total: Tensor) -> Tally:
        tally.voters, tally.total = list(updates.senders), total
        if self.scaffold:
            rates = [self.scaffold.inverse_distance(sender.count) for sender in updates.senders]
            tally.control = updates.matrix.weighted_sum(torch.tensor(rates, dtype=torch.float64))
        return tally


def _kept(tally: Tally, updates: Updates, reused: bool) -> Tally:
    tally.voters = list(updates.senders)
    tally.kept = [Updates.of(updates.senders, updates.values.clone()) if reused else updates]
    return tally


def _keep(updates: Updates, keep: list[bool], reason: str, tally: Tally) -> Updates:
    pairs = zip(updates.senders, keep, strict=True)
    tally.left_out += [Rejection(sender.name, reason) for sender, kept in pairs if not kept]
    return updates.select([row for row, kept in enumerate(keep) if kept])


def _add(total: Tensor | None, part: Tensor | None) -> Tensor | None:
    if total is None or part is None:
        return part if total is None else total
    return total + part
