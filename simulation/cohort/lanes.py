"""The layouts of a group's activations.

They are `[lanes, examples, ...]`, with whichever strides the layer before found fastest. A lane is
a client's batch or, from a convolution to the next reshape or dense layer, one of its equal parts.
"""

import torch
from torch import Tensor


def in_lanes(values: Tensor, lanes: int) -> Tensor:
    """The same examples, in the same order, in so many lanes."""
    return values if len(values) == lanes else values.reshape(lanes, -1, *values.shape[2:])


def side_by_side(values: Tensor) -> Tensor:
    """From `[lanes, examples, channels, ...]` to channels-last `[examples, lanes × channels, ...]`.

    A kernel that treats channels or their groups alone then serves every lane in one call.
    """
    return values.permute(1, *range(3, values.ndim), 0, 2).contiguous().flatten(-2).movedim(-1, 1)


def apart(values: Tensor, lanes: int) -> Tensor:
    """The inverse of `side_by_side`, as a view."""
    return torch.unflatten(values, 1, (lanes, -1)).transpose(0, 1)


def laid_like(values: Tensor, model: Tensor) -> Tensor:
    """`values` with the strides of `model`: pointwise kernels are vectorised only on like ones."""
    return values if values.stride() == model.stride() else torch.empty_like(model).copy_(values)
