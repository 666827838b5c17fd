"""Convolutions with other weights for each client, and the max pooling that follows them."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from simulation.cohort.layers import Backward, Group

Pair = tuple[int, int]

_NARROW = 16


@dataclass(frozen=True)
class Convolution:
    """One grouped, channels-last convolution with a group for each client."""

    weight: str
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    pool: int = 1
    """The side and the stride of the max pooling after it."""

    def __call__(self, inputs: Tensor, group: Group) -> tuple[Tensor, Backward]:
        clients, examples, channels = inputs.shape[:3]
        weight = group.copies(self.weight, _channels_last)
        kernels = weight.value[:clients].flatten(0, 1)
        # A lone group of few channels gets far slower kernels, so its halves go as two.
        halved = clients == 1 and channels < _NARROW and examples % 2 == 0
        lanes = 2 if halved else clients
        if halved:
            kernels = torch.cat([kernels, kernels])
        images = _side_by_side(inputs, lanes)
        geometry, groups = (self.stride, self.padding, self.dilation), self.groups * lanes
        output = F.conv2d(images, kernels, None, *geometry, groups)
        pooled, unpool = _max_pool(output, (self.pool, self.pool))

        def backward(errors: Tensor, onward: bool) -> Tensor:
            wanted = (onward, weight.descent is not None, False)
            spread = unpool(_side_by_side(errors, lanes), True)
            before, gradient, _ = torch.ops.aten.convolution_backward(
                spread, images, kernels, None, *geometry, False, (0, 0), groups, wanted
            )
            if weight.descent:
                gradient = gradient.unflatten(0, (lanes, -1))
                weight.step(gradient[:1] + gradient[1:] if halved else gradient)
            return _apart(before, lanes, clients) if onward else errors

        return _apart(pooled, lanes, clients), backward


def _max_pool(images: Tensor, window: Pair) -> tuple[Tensor, Backward]:
    if window == (1, 1):
        return images, lambda errors, _: errors
    pooled, places = F.max_pool2d(images, window, return_indices=True)
    unpool = torch.ops.aten.max_pool2d_with_indices_backward
    return pooled, lambda errors, _: unpool(errors, images, window, window, 0, 1, False, places)


def _side_by_side(images: Tensor, lanes: int) -> Tensor:
    """From `[clients, examples, channels, ...]` to `[examples, lanes × channels, ...]`."""
    if lanes != len(images):
        images = images[0].unflatten(0, (lanes, -1))
    return images.permute(1, 3, 4, 0, 2).flatten(3).contiguous().permute(0, 3, 1, 2)


def _apart(images: Tensor, lanes: int, clients: int) -> Tensor:
    images = images.unflatten(1, (lanes, -1)).transpose(0, 1)
    if lanes == clients:
        return images
    return images.movedim(2, -1).contiguous().flatten(0, 1).movedim(-1, 1)[None]


def _channels_last(kernels: Tensor) -> Tensor:
    return kernels.clone(memory_format=torch.channels_last)
