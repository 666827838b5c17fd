"""Allocating one block after another without faulting in new pages for each."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# Below these sizes there is nothing to gain, and above them glibc never reuses memory.
_BLOCK_BYTES = range(1 << 20, 1 << 25)
# As torch's own. Some BLAS kernels round differently at another alignment.
_ALIGNMENT = 64


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, through NumPy's allocator, which unlike torch's reuses a freed block."""
    size = math.prod(shape) * dtype.itemsize
    if size not in _BLOCK_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return torch.from_numpy(room[start : start + size]).view(dtype).view(shape)


def empty_like(tensor: Tensor) -> Tensor:
    """A contiguous tensor of the same shape, dtype and device."""
    return empty(tensor.shape, tensor.dtype, tensor.device)
