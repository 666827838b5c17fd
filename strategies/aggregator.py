"""The server's side of a round, shared by the round loop and the Flower strategies."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.intake import Intake, Tally
from strategies.layout import Layout, Weights, all_finite
from strategies.matrix import Window
from strategies.optimizers import ServerOptimizer, Sgd
from strategies.privacy.central import CentralPrivacy
from strategies.rules import Mean, Rule
from strategies.rules.trimmed_mean import median
from strategies.scaffold import ServerControl
from strategies.stage import Stage
from strategies.updates import Updates


@dataclass(frozen=True)
class Outcome:
    """The weights after a round: those from before it, if it was `skipped` for some reason."""

    weights: Weights
    skipped: str | None = None


class Aggregator:
    """Admit → bound → combine → noise → server step. `intake` does the first part, anywhere."""

    def __init__(
        self,
        rule: Rule,
        optimizer: ServerOptimizer | None = None,
        privacy: CentralPrivacy | None = None,
        control: ServerControl | None = None,
    ) -> None:
        # Exactly `Mean`: a subclass may combine in any way.
        self.mean = rule if type(rule) is Mean else None
        if privacy and (self.mean is None or self.mean.cap == torch.inf or control):
            raise ValueError("central privacy needs a plain mean with capped weights")
        self.rule, self.optimizer = rule, optimizer or Sgd()
        self.privacy, self.control = privacy, control
        stages = {"rule": rule, "server": self.optimizer, "privacy": privacy, "control": control}
        self._stages: dict[str, Stage] = {name: s for name, s in stages.items() if s is not None}

    def intake(self, *, measure: bool = False) -> Intake:
        """How the coming round's updates are to be tallied."""
        clip = self.privacy.clip if self.privacy else None
        return Intake(self.mean, clip, self.control.schedule if self.control else None, measure)

    def finish(
        self,
        layout: Layout,
        weights: Weights,
        tally: Tally,
        round_number: int,
        population: int,
        *,
        in_place: bool = False,
    ) -> Outcome:
        """Move the weights by a round's tally, or leave them and every stage as they were.

        With `in_place`, the tally's total is used up, and the new weights may lie in its memory.
        For a large model, fresh memory costs more than the arithmetic.
        """
        if shortfall := self._shortfall(len(tally.voters)):
            return Outcome(weights, shortfall)
        if not layout.size:
            return Outcome(weights, "the model has no numbers to move")
        before = self.state()
        device = weights[layout.entries[0].name].device
        update = self._combine(layout, tally, round_number, in_place).to(device)
        step = self.optimizer.step(update[: layout.trained])
        if layout.trained < layout.size:
            step = torch.cat([step, update[layout.trained :]])
        kept = self.optimizer.state or self.mean is None  # A stage may hold on to the step.
        moved = layout.add(weights, step, in_place=in_place and not kept)
        if self.control and tally.control is not None:
            self.control.advance(tally.control[: layout.trained], len(tally.voters), population)
        if not all(map(all_finite, [*moved.values(), *self.state().values()])):
            self.restore(before)
            return Outcome(weights, "the combined update overflows the model")
        return Outcome(moved)

    def state(self) -> dict[str, Tensor]:
        """Every stage's state, as `stage.name`."""
        stages = self._stages.items()
        return {f"{name}.{key}": t for name, stage in stages for key, t in stage.state.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state`."""
        for name, stage in self._stages.items():
            own = (key for key in state if key.startswith(f"{name}."))
            stage.state = {key.removeprefix(f"{name}."): state[key] for key in own}

    def _shortfall(self, voters: int) -> str | None:
        if self.privacy:  # Whether a private round is applied must not depend on the replies.
            return None
        if voters == 0:
            return "no client sent a usable update"
        if voters < self.rule.least_voters:
            return f"too few voters: the rule needs {self.rule.least_voters}, and had {voters}"
        return None

    def _combine(self, layout: Layout, tally: Tally, round_number: int, in_place: bool) -> Tensor:
        if self.mean is None:
            return self._combine_cohort(layout, Updates.join(tally.kept))
        total = torch.zeros(layout.size, dtype=layout.dtype) if tally.total is None else tally.total
        if self.privacy:
            return self.privacy.release(total / self.mean.cap, tally.norms, round_number)
        weight = float(self.mean.weights(tally.voters).sum())
        return total.div_(weight) if in_place else total / weight

    def _combine_cohort(self, layout: Layout, updates: Updates) -> Tensor:
        width = layout.size if self.rule.coordinatewise else layout.trained
        matrix = updates.matrix
        seen = matrix if width == layout.size else Window(matrix, 0, width)
        combined = self.rule.combine(Updates(updates.senders, seen))
        if not isinstance(combined, Tensor) or combined.shape != (width,):
            name = type(self.rule).__name__
            raise ValueError(f"{name}.combine must return a tensor of shape ({width},)")
        combined = combined.to(matrix.device, matrix.dtype)
        if width == layout.size:
            return combined
        return torch.cat([combined, median(Window(matrix, width, layout.size))])
