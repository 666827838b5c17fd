"""Normalisation, by torch's own kernels on the clients' channels side by side."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from simulation.cohort.lanes import apart, in_lanes, side_by_side
from simulation.cohort.layers import Backward, Group, differentiated

Part = tuple[slice, int, Callable[..., Tensor]]
"""Some lanes, how many of their examples are real, and the function that normalises those."""


@dataclass(frozen=True)
class GroupNorm:
    """Group normalisation. With one group on flat features, it is layer normalisation."""

    affine: Mapping[str, str]
    """The names of the `weight` and the `bias`, if it has them."""
    groups: int
    eps: float

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        function = partial(torch.group_norm, num_groups=self.groups * len(inputs), eps=self.eps)
        return _normalised(inputs, group, self.affine, [(slice(None), inputs.shape[1], function)])


@dataclass(frozen=True)
class BatchNorm:
    """Batch normalisation over each client's own examples, without their padding."""

    affine: Mapping[str, str]
    statistics: tuple[str | None, str | None]
    """The names of the running mean and variance."""
    training: bool
    momentum: float
    eps: float

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        batch, lanes = in_lanes(inputs, group.clients), len(inputs)
        sizes = group.lineup.sizes[group.step, : group.clients].tolist()
        parts, first = list[Part](), 0
        for size, run in itertools.groupby(
            sizes if self.training else [batch.shape[1]] * len(sizes)
        ):
            rows = slice(first, first := first + len(list(run)))
            parts.append((rows, size, self._function(group, rows)))
        output, back = _normalised(batch, group, self.affine, parts)
        return output, lambda errors, onward: in_lanes(back(errors, onward), lanes)

    def _function(self, group: Group, clients: slice) -> Callable[..., Tensor]:
        mean, variance = (
            group.tracked(name)[clients].view(-1) if name else None for name in self.statistics
        )
        return partial(
            F.batch_norm,
            running_mean=mean,
            running_var=variance,
            training=self.training,
            momentum=self.momentum,
            eps=self.eps,
        )


@dataclass(frozen=True)
class Count:
    """Adds one to an integer buffer, as batch normalisation does in each step."""

    buffer: str

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        group.tracked(self.buffer)[: group.clients] += 1
        return inputs, lambda errors, _: errors


def _normalised(
    inputs: Tensor, group: Group, affine: Mapping[str, str], parts: Sequence[Part]
) -> tuple[Tensor, Backward]:
    lanes, copies = len(inputs), {role: group.copies(name) for role, name in affine.items()}
    values = {role: group.by_lane(own.value, lanes) for role, own in copies.items()}
    outputs, ways_back = zip(
        *(
            differentiated(
                function,
                input=side_by_side(inputs[rows, :size]),
                **{role: value[rows].flatten() for role, value in values.items()},
            )
            for rows, size, function in parts
        ),
        strict=True,
    )

    def joined(pieces: Sequence[Tensor]) -> Tensor:
        if len(pieces) == 1:
            return apart(pieces[0], lanes)
        whole = torch.zeros_like(inputs)
        for (rows, size, _), piece in zip(parts, pieces, strict=True):
            whole[rows, :size] = apart(piece, rows.stop - rows.start)
        return whole

    def backward(errors: Tensor, _: bool) -> Tensor:
        pairs = zip(parts, ways_back, strict=True)
        gradients = [back(side_by_side(errors[rows, :size])) for (rows, size, _), back in pairs]
        for role, own in copies.items():
            own.step(group.by_client(torch.cat([g[role] for g in gradients]).view(lanes, -1)))
        return joined([gradient["input"] for gradient in gradients])

    return joined(outputs), backward
