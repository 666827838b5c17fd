"""Layers that take a group of clients forward and back, and update their weights on the way back.

No layer mixes clients. `lanes.py` describes their activations.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from simulation.cohort.descent import Descent
from simulation.cohort.lanes import in_lanes
from simulation.cohort.lineup import Lineup
from simulation.cohort.parameters import Copies, Factors, Mixed, cheapest
from strategies.layout import Weights

Backward = Callable[[Tensor, bool], Tensor]
"""Takes the errors at a layer's output and, if asked, returns those at its input."""


@dataclass
class Group:
    """The state of one lineup's training."""

    lineup: Lineup
    descent: Descent
    weights: Weights
    """The global weights that are trained."""
    frozen: Weights
    """The other parameters, and the buffers."""
    corrections: Weights
    step: int = 0
    clients: int = 0
    """How many of the first clients take this step."""
    changes: dict[str, Copies | Factors | Mixed] = field(default_factory=dict)
    buffers: dict[str, Copies] = field(default_factory=dict)

    def copies(self, name: str, arrange: Callable[[Tensor], Tensor] = Tensor.contiguous) -> Copies:
        """The clients' copies of a parameter, laid out in memory by `arrange`."""
        clients = len(self.lineup.jobs)
        if name in self.frozen:
            return Copies(arrange(self.frozen[name]), clients, None, None)
        if name not in self.changes:
            origin, correction = arrange(self.weights[name]), self.corrections.get(name)
            self.changes[name] = Copies(origin, clients, self.descent, correction)
        copies = self.changes[name]
        assert isinstance(copies, Copies)
        return copies

    def matrix(self, name: str) -> Copies | Factors | Mixed:
        """The clients' versions of a weight matrix, in the cheaper form."""
        if self.step == 0 and name in self.weights and self.descent.linear and not self.corrections:
            origin = self.weights[name].contiguous()
            self.changes[name] = cheapest(origin, self.lineup, self.descent)
        return self.changes.get(name) or self.copies(name)

    def tracked(self, name: str) -> Tensor:
        """The clients' copies of a buffer, to be changed in place. A counter's start from zero."""
        if name not in self.buffers:
            first = self.frozen[name]
            origin = (
                first.clone()
                if first.is_floating_point()
                else self.lineup.like.new_zeros(first.shape)
            )
            self.buffers[name] = Copies(origin, len(self.lineup.jobs), Descent(0), None)
        return self.buffers[name].value

    def by_lane(self, values: Tensor, lanes: int) -> Tensor:
        """Each lane's row of a tensor with a row a client. Rows keep their strides."""
        values, parts = values[: self.clients], lanes // self.clients
        if parts == 1:
            return values
        strides = (values[0].numel(), *values.stride()[1:])
        rows = values.new_empty_strided((lanes, *values.shape[1:]), strides)
        rows.unflatten(0, (-1, parts)).copy_(values[:, None])
        return rows

    def by_client(self, rows: Tensor) -> Tensor:
        """The sum of each client's rows, of a tensor with a row a lane."""
        return rows if len(rows) == self.clients else rows.unflatten(0, (self.clients, -1)).sum(1)


class Layer(Protocol):
    """One link of a chain. It holds no state of any client's."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        """The output, and the way back."""


@dataclass(frozen=True)
class Linear:
    """`inputs @ weight.T`, by the name of the weight."""

    weight: str

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        weight, rows = group.matrix(self.weight), in_lanes(inputs, group.clients)

        def backward(errors: Tensor, onward: bool) -> Tensor:
            before = in_lanes(weight.back(errors), len(inputs)) if onward else errors
            weight.learn(errors, rows)
            return before

        return weight.times(rows), backward


@dataclass(frozen=True)
class Bias:
    """Adds a number to each feature or channel. It overwrites its input."""

    bias: str

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        bias, image = group.copies(self.bias), range(3, inputs.ndim)

        def backward(errors: Tensor, _: bool) -> Tensor:
            bias.step(group.by_client(errors.sum((1, *image))))
            return errors

        shape = (len(inputs), 1, -1, *(1 for _ in image))
        return inputs.add_(group.by_lane(bias.value, len(inputs)).view(shape)), backward


def differentiated(
    function: Callable[..., Tensor], **tensors: Tensor
) -> tuple[Tensor, Callable[[Tensor], dict[str, Tensor]]]:
    """`function(**tensors)`, and autograd's way from errors at that to those at the tensors."""
    leaves = {name: t.detach().requires_grad_(t.is_floating_point()) for name, t in tensors.items()}
    with torch.enable_grad():
        output = function(**leaves)

    def back(errors: Tensor) -> dict[str, Tensor]:
        gradients = torch.autograd.grad(output, list(leaves.values()), errors)
        return dict(zip(leaves, gradients, strict=True))

    return output.detach(), back
