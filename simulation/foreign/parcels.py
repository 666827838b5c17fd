"""Flower's objects in the form in which they pass between processes."""

import copyreg
import io
import pickle
from typing import Any

from flwr.app import Array

Parcel = tuple[bytes, list[bytes]]
"""An object's pickle and, apart from it and not copied, the data of its arrays."""


def pack(value: object) -> Parcel:
    """A snapshot: later changes to the object do not reach it."""
    file, arrays = io.BytesIO(), []

    def set_aside(buffer: pickle.PickleBuffer) -> None:
        arrays.append(bytes(memoryview(buffer).obj))

    pickler = pickle.Pickler(file, protocol=5, buffer_callback=set_aside)
    pickler.dispatch_table = {**copyreg.dispatch_table, Array: _reduce}
    pickler.dump(value)
    return file.getvalue(), arrays


def unpack(parcel: Parcel) -> Any:
    """A new copy of a packed object, which shares only the immutable data of its arrays."""
    return pickle.loads(parcel[0], buffers=parcel[1])


def _reduce(array: Array) -> tuple[type[Array], tuple[object, ...]]:
    return Array, (array.dtype, tuple(array.shape), array.stype, pickle.PickleBuffer(array.data))
