"""Convolutions over one or two dimensions, with other weights for each client."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from simulation.cohort.lanes import apart, in_lanes, side_by_side
from simulation.cohort.layers import Backward, Group

Pair = tuple[int, int]

# Pooling has a fixed cost for each pixel, which this many channels side by side hide.
_WIDE = 96


@dataclass(frozen=True)
class Convolution:
    """One grouped, channels-last convolution with a group for each lane.

    A sequence goes as an image of one row, which torch would else lay out channels first.
    """

    weight: str
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    whole: bool = False
    """Whether a later layer needs each client's batch in one lane."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        weight = group.copies(self.weight, _channels_last)
        lanes = self._lanes(inputs, group.clients, weight.origin)
        kernels = _as_images(group.by_lane(weight.value, lanes)).flatten(0, 1)
        if len(kernels) == 1:  # Its first stride is arbitrary, and torch's plain kernel minds.
            kernels = torch.empty_like(kernels, memory_format=torch.channels_last).copy_(kernels)
        images = side_by_side(_as_images(in_lanes(inputs, lanes)))
        geometry, groups = (self.stride, self.padding, self.dilation), self.groups * lanes
        output = F.conv2d(images, kernels, None, *geometry, groups)

        def own(values: Tensor) -> Tensor:
            return values if inputs.ndim == 5 else values.squeeze(3)

        def backward(errors: Tensor, onward: bool) -> Tensor:
            spread = side_by_side(_as_images(errors))
            wanted = (onward, weight.descent is not None, False)
            before, gradient, _ = torch.ops.aten.convolution_backward(
                spread, images, kernels, None, *geometry, False, (0, 0), groups, wanted
            )
            if weight.descent:
                weight.step(group.by_client(own(gradient.unflatten(0, (lanes, -1)))))
            return in_lanes(own(apart(before, lanes)), len(inputs)) if onward else errors

        return own(apart(output, lanes)), backward

    def _lanes(self, inputs: Tensor, clients: int, kernels: Tensor) -> int:
        """Few clients with few filters are cut into more lanes, unless kernels outweigh images."""
        if self.whole:
            return clients
        if kernels.numel() <= inputs[0].numel() and len(inputs) > clients:
            return len(inputs)  # To join them again would take a copy.
        examples = len(inputs) * inputs.shape[1] // clients
        most = math.ceil(_WIDE / (clients * len(kernels)))
        most = min(most, inputs.numel() // (clients * kernels.numel()))
        return clients * max((n for n in range(1, most + 1) if examples % n == 0), default=1)


def _as_images(values: Tensor) -> Tensor:
    return values if values.ndim == 5 else values.unsqueeze(3)


def _channels_last(kernels: Tensor) -> Tensor:
    return kernels.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
