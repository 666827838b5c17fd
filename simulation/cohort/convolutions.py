"""Convolutions with other weights for each client, and the max pooling that follows them."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from simulation.cohort.layers import Backward, Group, in_lanes

Pair = tuple[int, int]

# Pooling has a fixed cost for each pixel, which this many channels side by side hide.
_WIDE = 96


@dataclass(frozen=True)
class Convolution:
    """One grouped, channels-last convolution with a group for each lane."""

    weight: str
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    pool: int = 1
    """The side and the stride of the max pooling after it."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        weight = group.copies(self.weight, _channels_last)
        lanes = self._lanes(inputs, group.clients, weight.origin)
        kernels = group.by_lane(weight.value, lanes).flatten(0, 1)
        images = _side_by_side(in_lanes(inputs, lanes))
        geometry, groups = (self.stride, self.padding, self.dilation), self.groups * lanes
        output, unpool = _max_pool(F.conv2d(images, kernels, None, *geometry, groups), self.pool)

        def backward(errors: Tensor, onward: bool) -> Tensor:
            wanted = (onward, weight.descent is not None, False)
            spread = unpool(_side_by_side(errors), True)
            before, gradient, _ = torch.ops.aten.convolution_backward(
                spread, images, kernels, None, *geometry, False, (0, 0), groups, wanted
            )
            if weight.descent:
                weight.step(group.by_client(gradient.unflatten(0, (lanes, -1))))
            return in_lanes(_apart(before, lanes), len(inputs)) if onward else errors

        return _apart(output, lanes), backward

    def _lanes(self, inputs: Tensor, clients: int, kernels: Tensor) -> int:
        """Few clients with few filters are cut into more lanes, unless kernels outweigh images."""
        if kernels.numel() <= inputs[0].numel() and len(inputs) > clients:
            return len(inputs)  # To join them again would take a copy.
        examples = len(inputs) * inputs.shape[1] // clients
        most = math.ceil(_WIDE / (clients * len(kernels)))
        most = min(most, inputs.numel() // (clients * kernels.numel()))
        return clients * max((n for n in range(1, most + 1) if examples % n == 0), default=1)


def _max_pool(images: Tensor, side: int) -> tuple[Tensor, Backward]:
    if side == 1:
        return images, lambda errors, _: errors
    window, shape = (side, side), images.shape
    pooled, places = F.max_pool2d(images, window, return_indices=True)

    def backward(errors: Tensor, _: bool) -> Tensor:
        # Only the shape of the images is read, so their memory is free in the meantime.
        spread = torch.empty(shape, dtype=errors.dtype, memory_format=torch.channels_last)
        unpool = torch.ops.aten.max_pool2d_with_indices_backward
        unpool(errors, spread, window, window, 0, 1, False, places, grad_input=spread)
        return spread

    return pooled, backward


def _side_by_side(images: Tensor) -> Tensor:
    """From `[lanes, examples, channels, ...]` to `[examples, lanes × channels, ...]`."""
    return images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def _apart(images: Tensor, lanes: int) -> Tensor:
    return torch.unflatten(images, 1, (lanes, -1)).transpose(0, 1)


def _channels_last(kernels: Tensor) -> Tensor:
    return kernels.clone(memory_format=torch.channels_last)
