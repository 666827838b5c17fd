"""Allocating large tensors without a page fault for every 4 KiB."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_LARGE = 1 << 20
# As torch's own. Some BLAS kernels round differently at another alignment.
_ALIGNMENT = 64


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, through NumPy's allocator, which reuses freed pages and asks for huge ones."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return torch.from_numpy(room[start : start + size]).view(dtype).view(shape)


def empty_like(tensor: Tensor) -> Tensor:
    """A contiguous tensor of the same shape, dtype and device."""
    return empty(tensor.shape, tensor.dtype, tensor.device)
