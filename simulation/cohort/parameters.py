"""A group's copies of one parameter, held whole or as the factors of their change."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fl_app.tasks.examples import Rows
from simulation.cohort.descent import Descent
from simulation.cohort.lineup import Lineup
from simulation.cohort.products import is_large, product
from strategies.layout import Layout
from strategies.matrix import Dense, Matrix

# Where examples' gradients cancel, rounding follows their own sizes and not their sum's. This share
# of their squares is added to a squared norm, so that clipping by it still bounds what is summed.
_ROUNDING = 1e-6


class Change(Protocol):
    """What training did to one parameter, for each client of a group."""

    def write(self, out: Tensor) -> None:
        """Write each client's change into `out`, which is `[clients, *shape]`."""

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """The clients' changes, weighted and summed."""

    def squares(self) -> Tensor:
        """The squared norm of each client's change, in float64."""


class Copies:
    """A whole copy for each client. The clients still training are the first rows."""

    def __init__(
        self, origin: Tensor, clients: int, descent: Descent | None, correction: Tensor | None
    ) -> None:
        """Copies keep the strides of `origin`. Without a `descent` the parameter is frozen."""
        self.origin, self.descent, self.correction = origin, descent, correction
        self.value = origin.expand(clients, *origin.shape)
        if descent:
            strides = (origin.numel(), *origin.stride())
            self.value = origin.new_empty_strided(self.value.shape, strides).copy_(self.value)
            self.moments, self.number = descent.moments(self.value), 0

    def step(self, gradient: Tensor) -> None:
        """Move the first `len(gradient)` clients."""
        if self.descent:
            rows = slice(len(gradient))
            correction = None if self.correction is None else self.correction[rows]
            self.number += 1
            value, moments = self.value[rows], self.moments[:, rows]
            self.descent.step(value, gradient, self.origin, moments, self.number, correction)

    def times(self, inputs: Tensor) -> Tensor:
        """`inputs @ weight.T`, for each client."""
        if not self.descent:
            return product(inputs.flatten(0, 1), self.origin.T).view(*inputs.shape[:2], -1)
        return product(inputs, self.value[: len(inputs)].mT)

    def back(self, errors: Tensor) -> Tensor:
        """`errors @ weight`, for each client."""
        return product(errors, self.value[: len(errors)])

    def learn(self, errors: Tensor, inputs: Tensor) -> None:
        """Take a step along the gradient `errors.T @ inputs`."""
        if not self.descent:
            return
        if not self.descent.plain:
            self.step(product(errors.mT, inputs))
            return
        if self.correction is not None:
            self.value[: len(errors)].add_(self.correction[: len(errors)], alpha=-self.descent.rate)
        if is_large(errors.mT, inputs):
            for value, left, right in zip(self.value, errors.mT, inputs, strict=False):
                value.add_(product(left, right), alpha=-self.descent.rate)
        else:
            self.value[: len(errors)].baddbmm_(errors.mT, inputs, alpha=-self.descent.rate)

    def write(self, out: Tensor) -> None:
        torch.sub(self.value, self.origin, out=out)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total: Tensor = torch.tensordot(weights, self._change, 1)
        return total

    def squares(self) -> Tensor:
        return Dense(self._change.reshape(len(self.value), -1)).norms().square()

    @functools.cached_property
    def _change(self) -> Tensor:
        return self.value - self.origin


class Factors:
    """A weight matrix held as `a * origin + errors.T @ diag(c) @ inputs`, a row for each example.

    With few examples a client, that is far less to hold than a copy, and nearly all the arithmetic
    is one large product with the `origin` that the group shares.
    """

    def __init__(self, origin: Tensor, steps: Rows, widths: Rows, descent: Descent) -> None:
        """`steps` has each client's number of steps, and `widths` each step's padded batch size."""
        self.origin, self.steps, self.step, widths = origin, steps, 0, widths[: steps[0]]
        self.ends = np.concatenate([[0], widths.cumsum()])
        mix = _mix(descent, len(widths))
        self.kept = mix[:, 0]
        self.scales = mix[:, 1:].repeat_interleave(torch.tensor(widths), 1).to(origin)
        self.errors, self.inputs = (
            origin.new_empty(len(self.steps), self.ends[-1], width) for width in origin.shape
        )

    def times(self, inputs: Tensor) -> Tensor:
        return self._product(inputs, self.origin.T, self.inputs, self.errors)

    def back(self, errors: Tensor) -> Tensor:
        return self._product(errors, self.origin, self.errors, self.inputs)

    def _product(self, batch: Tensor, origin: Tensor, near: Tensor, far: Tensor) -> Tensor:
        result = product(batch.flatten(0, 1), origin).view(*batch.shape[:2], -1)
        if seen := self.ends[self.step]:
            past = slice(len(batch)), slice(seen)
            overlaps = torch.bmm(batch, near[past].mT).mul_(self.scales[self.step, :seen])
            result.baddbmm_(overlaps, far[past], beta=float(self.kept[self.step]))
        return result

    def learn(self, errors: Tensor, inputs: Tensor) -> None:
        now = slice(len(errors)), slice(*self.ends[self.step : self.step + 2])
        self.errors[now], self.inputs[now] = errors, inputs
        self.step += 1

    def write(self, out: Tensor) -> None:
        for client, step in enumerate(self.steps):
            seen, shrunk = self.ends[step], float(self.kept[step] - 1)
            errors = self.errors[client, :seen] * self.scales[step, :seen, None]
            inputs = self.inputs[client, :seen]
            torch.add(product(errors.T, inputs), self.origin, alpha=shrunk, out=out[client])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        scales = self.scales[self.steps] * weights[:, None]
        errors, inputs = (self.errors * scales[..., None]).flatten(0, 1), self.inputs.flatten(0, 1)
        if self.steps[-1] < self.steps[0]:
            written = np.arange(self.ends[-1]) < self.ends[self.steps, None]
            rows = torch.from_numpy(np.flatnonzero(written))
            errors, inputs = errors.index_select(0, rows), inputs.index_select(0, rows)
        shrunk = float((self.kept[self.steps] - 1) @ weights.double())
        return product(errors.T, inputs).add_(self.origin, alpha=shrunk)

    def squares(self) -> Tensor:
        parts = []
        steps, firsts, counts = np.unique(self.steps, return_index=True, return_counts=True)
        for step, first, count in zip(steps, firsts, counts, strict=True):
            past, shrunk = (
                (slice(first, first + count), slice(self.ends[step])),
                self.kept[step] - 1,
            )
            errors = self.errors[past] * self.scales[step, past[1], None]
            inputs = self.inputs[past]
            terms = product(errors, errors.mT).mul_(product(inputs, inputs.mT)).double()
            total, uncancelled = terms.sum((1, 2)), terms.diagonal(0, 1, 2).sum(1)
            if shrunk:
                along = product(inputs.flatten(0, 1), self.origin.T).view_as(errors).mul_(errors)
                own = shrunk**2 * self.origin.double().square().sum()
                total += own + 2 * shrunk * along.sum((1, 2), dtype=torch.float64)
                uncancelled += own
            parts.append(total.clamp(min=0) + _ROUNDING * uncancelled)
        return torch.cat(parts[::-1])


class Mixed:
    """A weight matrix held as copies for a group's large clients, and as factors for the rest."""

    def __init__(self, copies: Copies, factors: Factors) -> None:
        self.copies, self.factors, self.cut = copies, factors, len(copies.value)

    def times(self, inputs: Tensor) -> Tensor:
        return self._joined(inputs, self.copies.times, self.factors.times)

    def back(self, errors: Tensor) -> Tensor:
        return self._joined(errors, self.copies.back, self.factors.back)

    def _joined(self, batch: Tensor, *parts: Callable[[Tensor], Tensor]) -> Tensor:
        large, small = parts[0](batch[: self.cut]), batch[self.cut :]
        return torch.cat([large, parts[1](small)]) if len(small) else large

    def learn(self, errors: Tensor, inputs: Tensor) -> None:
        self.copies.learn(errors[: self.cut], inputs[: self.cut])
        if len(errors) > self.cut:
            self.factors.learn(errors[self.cut :], inputs[self.cut :])

    def write(self, out: Tensor) -> None:
        self.copies.write(out[: self.cut])
        self.factors.write(out[self.cut :])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        large, small = weights[: self.cut], weights[self.cut :]
        return self.copies.weighted_sum(large) + self.factors.weighted_sum(small)

    def squares(self) -> Tensor:
        return torch.cat([self.copies.squares(), self.factors.squares()])


def cheapest(origin: Tensor, lineup: Lineup, descent: Descent) -> Copies | Factors | Mixed:
    """The form in which to hold a group's versions of a matrix, if its steps are linear."""
    # Factors cost the square of a client's examples. A copy costs a pass over the matrix in each
    # step, which a large batch pays for.
    widths = lineup.sizes.max(1)
    sizes = widths.cumsum()[lineup.steps - 1] * sum(origin.shape) / origin.numel()
    large = int((sizes > min(2, 40 / widths[0])).sum())
    if large == len(sizes):
        return Copies(origin, large, descent, None)
    factors = Factors(origin, lineup.steps[large:], widths, descent)
    return Mixed(Copies(origin, large, descent, None), factors) if large else factors


@functools.lru_cache(64)
def _mix(descent: Descent, steps: int) -> Tensor:
    """Row `t`: the shares of the origin and of each step's gradient in the weights after `t` steps.

    The optimiser is linear, so it finds them by running on unit vectors.
    """
    origin, *gradients = torch.eye(steps + 1, dtype=torch.float64)
    value, moments, rows = origin.clone(), descent.moments(origin), [origin]
    for number, gradient in enumerate(gradients, 1):
        descent.step(value, gradient, origin, moments, number)
        rows.append(value.clone())
    return torch.stack(rows)


class Changes(Matrix):
    """A group's updates. Their weighted sum is found without building a row for each client."""

    def __init__(self, changes: Mapping[str, Change], layout: Layout, clients: int) -> None:
        super().__init__(clients, layout.size, layout.dtype, torch.device("cpu"))
        self.changes, self.layout = changes, layout
        self._built: Dense | None = None

    def columns(self, start: int, stop: int) -> Tensor:
        return self._rows().columns(start, stop)

    def select(self, rows: Sequence[int]) -> Matrix:
        return self._rows().select(rows)

    def norms(self, centre: Tensor | None = None) -> Tensor:
        if centre is None:
            norms = (
                torch.stack([change.squares() for change in self.changes.values()]).sum(0).sqrt()
            )
            if norms.isfinite().all():  # Else the squares may have overflowed where a row has not.
                return norms
        return self._rows().norms(centre)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total, weights = torch.zeros(self.width, dtype=self.dtype), weights.to(self.dtype)
        views = self.layout.split(total)
        for name, change in self.changes.items():
            views[name].copy_(change.weighted_sum(weights))
        return total

    def _rows(self) -> Dense:
        if not self._built:
            values = torch.empty(self.rows, self.width, dtype=self.dtype)
            values[:, self.layout.trained :] = 0
            views = self.layout.split(values)
            for name, change in self.changes.items():
                change.write(views[name])
            self._built = Dense(values)
        return self._built
