"""Between tensors and Flower's arrays, which hold the bytes of `.npy` files."""

import io
import math
import warnings
from functools import lru_cache

import numpy as np
import torch
from flwr.app import Array, ArrayRecord
from torch import Tensor

from strategies.layout import Weights

# NumPy has no bfloat16, so its bits travel as int16, under this `Array.dtype`.
_BFLOAT16 = "bfloat16"
_NUMPY = "numpy.ndarray"
_MAGIC = b"\x93NUMPY\x01\x00"

# Torch has no read-only tensors, and says so once in a process. Ours are never written to.
with warnings.catch_warnings(action="ignore"):
    torch.from_numpy(np.frombuffer(b"0", np.uint8))


def encode(weights: Weights) -> ArrayRecord:
    """Weights in the form that stock Flower clients read."""
    return ArrayRecord({name: _array(tensor) for name, tensor in weights.items()})


def decode(record: ArrayRecord) -> Weights:
    """A record's tensors, as read-only views of its bytes."""
    return {name: view(array) for name, array in record.items()}


def view(array: Array) -> Tensor:
    """An array as a read-only tensor, on the terms of `flat_view`."""
    values, shape = flat_view(array)
    return values.view(shape)


def flat_view(array: Array) -> tuple[Tensor, tuple[int, ...]]:
    """An array's numbers in a row, and its shape. No memory is taken, whatever its header claims.

    Raises:
        ValueError: if the bytes are not a whole array of real numbers.
    """
    data = array.data
    if not data.startswith(_MAGIC):
        raise ValueError("not an array")
    start = len(_MAGIC) + 2 + int.from_bytes(data[len(_MAGIC) : len(_MAGIC) + 2], "little")
    shape, fortran, dtype = _header(data[len(_MAGIC) : start])
    if math.prod(shape) * dtype.itemsize != len(data) - start:
        raise ValueError("its bytes do not match its shape")
    values = np.frombuffer(data, dtype, offset=start)
    if fortran:
        values = values.reshape(shape, order="F").ravel()
    if start % dtype.itemsize or not dtype.isnative:
        values = values.astype(dtype.newbyteorder("="))
    tensor = torch.from_numpy(values)
    if array.dtype == _BFLOAT16 and tensor.dtype is torch.int16:
        tensor = tensor.view(torch.bfloat16)
    return tensor, shape


def _array(tensor: Tensor) -> Array:
    bfloat16 = tensor.dtype is torch.bfloat16
    values = (tensor.view(torch.int16) if bfloat16 else tensor).contiguous().numpy(force=True)
    # What `Array(tensor)` gives, with one copy of the numbers in place of two.
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(values))
    data = b"".join([header.getvalue(), values.ravel().data])
    return Array(_BFLOAT16 if bfloat16 else str(values.dtype), values.shape, _NUMPY, data)


@lru_cache(maxsize=1024)
def _header(text: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(io.BytesIO(text))
    except Exception as error:  # A damaged header fails in Python's parser, in many ways.
        raise ValueError("its header is damaged") from error
    if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**63:
        raise ValueError("its shape is impossible")
    if dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError("it does not hold real numbers")
    return tuple(map(int, shape)), fortran, dtype
