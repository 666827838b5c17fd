"""Values on their way between processes, with their arrays outside the pickle."""

import io
import os
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from simulation.ray_session import ray

# Ray's object store takes milliseconds for an object of any size. A file that is written over
# stays in the page cache, and takes a tenth of that, until the two copies outweigh it.
_LARGEST_IN_FILE = 1 << 24
_SMALLEST_SHARED = 1 << 20


@dataclass(frozen=True)
class Parcel:
    """A pickle with its arrays, or with their sizes and the file that holds them."""

    pickled: bytes
    arrays: list[NDArray[np.uint8]]
    sizes: list[int]
    file: Path | None

    def open(self) -> Any:
        """The value. Its large arrays may lie in memory that other processes read too."""
        if self.file is None:
            arrays = [a if a.size >= _SMALLEST_SHARED else _own(a.size, a) for a in self.arrays]
        else:
            arrays = [_own(size) for size in self.sizes]
            with self.file.open("rb") as file:
                for array in arrays:
                    file.readinto(array.data)
        return pickle.loads(self.pickled, buffers=arrays)


def pack(value: object, file: Path | None = None) -> Parcel:
    """Wrap a value. A `file` is for a reader on this machine, and must not be reused before."""
    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    _Pickler(stream, 5, buffer_callback=buffers.append).dump(value)  # type: ignore[no-untyped-call]
    arrays = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
    sizes = [array.size for array in arrays]
    if file is None or sum(sizes) > _LARGEST_IN_FILE:
        return Parcel(stream.getvalue(), arrays, sizes, None)
    with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as target:
        target.writelines(array.data for array in arrays)
    return Parcel(stream.getvalue(), [], sizes, file)


class _Pickler(ray.cloudpickle.CloudPickler):
    def reducer_override(self, value: object) -> Any:
        if type(value) is nn.Parameter:  # It may be trained in place, so it is never shared.
            return _parameter, (value.data, value.requires_grad)
        if type(value) is not Tensor or value.requires_grad or not _is_plain(value):
            return super().reducer_override(value)  # type: ignore[no-untyped-call]
        flat = value.cpu().contiguous().as_strided([value.numel()], [1])
        return _tensor, (flat.view(torch.uint8).numpy(), value.dtype, tuple(value.shape))


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized and tensor.numel() > 0


def _own(size: int, content: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
    # Aligned as torch aligns: the last bits of a product can depend on that.
    array = torch.empty(size, dtype=torch.uint8).numpy()
    if content is not None:
        array[:] = content
    return array


def _tensor(data: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors, and says so.
        return torch.from_numpy(data).view(dtype).view(shape)


def _parameter(data: Tensor, trained: bool) -> nn.Parameter:
    return nn.Parameter(data.clone(), trained)
