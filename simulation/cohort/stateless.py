"""Layers with nothing to train: activations, pooling, dropout and reshapes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from simulation.cohort import dropout
from simulation.cohort.convolutions import Pair
from simulation.cohort.lanes import apart, in_lanes, laid_like, side_by_side
from simulation.cohort.layers import Backward, Group, differentiated


@dataclass(frozen=True)
class Relu:
    """The rectifier."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        output, gate = inputs.relu(), torch.ops.aten.threshold_backward
        return output, lambda errors, _: gate(laid_like(errors, output), output, 0)


@dataclass(frozen=True)
class Tanh:
    """The hyperbolic tangent, by NumPy's kernel, which is several times as quick as torch's."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        output, slope = torch.from_numpy(np.tanh(inputs.numpy())), torch.ops.aten.tanh_backward
        return output, lambda errors, _: slope(laid_like(errors, output), output)


@dataclass(frozen=True)
class MaxPool:
    """Max pooling over images, which does not hold on to them as autograd would."""

    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    ceil_mode: bool

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        images, lanes = side_by_side(inputs), len(inputs)
        geometry = self.window, self.stride, self.padding, self.dilation, self.ceil_mode
        shape, (pooled, places) = images.shape, F.max_pool2d_with_indices(images, *geometry)

        def backward(errors: Tensor, _: bool) -> Tensor:
            spread = torch.empty(shape, dtype=errors.dtype, memory_format=torch.channels_last)
            # Of the images, it reads only the shape.
            unpool = torch.ops.aten.max_pool2d_with_indices_backward
            unpool(side_by_side(errors), spread, *geometry, places, grad_input=spread)
            return apart(spread, lanes)

        return apart(pooled, lanes), backward


@dataclass(frozen=True)
class Reshape:
    """Gives each example another shape, and each client one lane."""

    shape: tuple[int, ...]

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        output, shape = inputs.reshape(group.clients, -1, *self.shape), inputs.shape
        return output, lambda errors, _: errors.reshape(shape)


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
    """Any function that treats each example alone, through autograd."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        def function(batch: Tensor) -> Tensor:
            return self.function(batch, *self.args, **self.kwargs)

        lanes, (output, back) = len(inputs), differentiated(function, batch=self.packed(inputs))

        def backward(errors: Tensor, _: bool) -> Tensor:
            return self.unpacked(back(laid_like(self.packed(errors), output))["batch"], lanes)

        return self.unpacked(output, lanes), backward

    def packed(self, values: Tensor) -> Tensor:
        """The lanes as one batch for the function."""
        return values.flatten(0, 1)

    def unpacked(self, batch: Tensor, lanes: int) -> Tensor:
        """The inverse of `packed`."""
        return torch.unflatten(batch, 0, (lanes, -1))


class PerChannel(PerExample):
    """One that also treats each channel alone, as pooling does."""

    def packed(self, values: Tensor) -> Tensor:
        return side_by_side(values)

    def unpacked(self, batch: Tensor, lanes: int) -> Tensor:
        return apart(batch, lanes)


class Pointwise(PerExample):
    """One that treats each number alone, wherever it lies."""

    def packed(self, values: Tensor) -> Tensor:
        return values

    def unpacked(self, batch: Tensor, lanes: int) -> Tensor:
        return batch
