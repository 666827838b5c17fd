"""Layers that take a group of clients forward and back, and update their weights on the way back.

Activations are `[lanes, examples, ...]`, with whichever strides the layer before found fastest. A
lane is a client's batch or, from a convolution to the next reshape, one of its equal parts. No
layer mixes clients or examples.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from simulation.cohort import dropout
from simulation.cohort.descent import Descent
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
    corrections: Weights
    step: int = 0
    clients: int = 0
    """How many of the first clients take this step."""
    changes: dict[str, Copies | Factors | Mixed] = field(default_factory=dict)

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


def in_lanes(values: Tensor, lanes: int) -> Tensor:
    """The same examples, in the same order, in so many lanes."""
    return values if len(values) == lanes else values.reshape(lanes, -1, *values.shape[2:])


class Layer(Protocol):
    """One link of a chain. It holds no state of any client's."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        """The output, and the way back."""


@dataclass(frozen=True)
class Linear:
    """`inputs @ weight.T`, by the name of the weight."""

    weight: str

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        weight = group.matrix(self.weight)

        def backward(errors: Tensor, onward: bool) -> Tensor:
            before = weight.back(errors) if onward else errors
            weight.learn(errors, inputs)
            return before

        return weight.times(inputs), backward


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


@dataclass(frozen=True)
class Relu:
    """The rectifier."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        output = inputs.relu()

        def backward(errors: Tensor, _: bool) -> Tensor:
            # The result has the strides of the output, which the layer before likes.
            gate = torch.ops.aten.threshold_backward
            before: Tensor = gate(errors, output, 0, grad_input=torch.empty_like(output))
            return before

        return output, backward


@dataclass(frozen=True)
class Reshape:
    """Gives each example another shape."""

    shape: tuple[int, ...]

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        output = inputs.reshape(group.clients, -1, *self.shape)
        return output, lambda errors, _: errors.reshape(inputs.shape)


@dataclass(frozen=True)
class Dropout:
    """The chain's dropout number `site`."""

    function: Callable[..., Any]
    rate: float
    site: int

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        seeds = group.lineup.seeds[group.step, : group.clients]
        examples = len(inputs) * inputs.shape[1] // group.clients
        shape = dropout.mask_shape(self.function, (examples, *inputs.shape[2:]))
        factors = in_lanes(dropout.mask(seeds, self.site, shape, self.rate, inputs), len(inputs))
        return inputs * factors, lambda errors, _: errors * factors


@dataclass(frozen=True)
class PerExample:
    """Any function that treats each example alone and has nothing to train, through autograd."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        batch = inputs.flatten(0, 1).detach()
        if batch.ndim == 4:
            batch = batch.contiguous(memory_format=torch.channels_last)
        with torch.enable_grad():
            batch.requires_grad_(batch.is_floating_point())
            output = self.function(batch, *self.args, **self.kwargs)

        def backward(errors: Tensor, _: bool) -> Tensor:
            (before,) = torch.autograd.grad(output, batch, errors.flatten(0, 1))
            return before.reshape(inputs.shape)

        return output.detach().unflatten(0, inputs.shape[:2]), backward
