"""Sorting every column of a block, which is nearly all the cost of the rank-based rules."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch
from torch import Tensor

# Up to this many rows, comparing whole rows pairwise beats calling a sort on each short column.
_NETWORK_ROWS = 32


def sorted_columns(block: Tensor) -> Tensor:
    """A `[rows, width]` block with each column in rising order."""
    if block.device.type != "cpu":
        return block.sort(0).values
    rows, width = block.shape
    if rows <= _NETWORK_ROWS:
        return torch.from_numpy(_sort_by_network(block.numpy()))
    # NumPy's vectorised sort needs each column contiguous. Torch transposes five times as fast as
    # NumPy does, but only from a contiguous tensor.
    columns = block.new_empty(width, rows)
    columns.copy_(block.contiguous().T).numpy().sort(axis=1)
    return columns.T


def _sort_by_network(values: np.ndarray) -> np.ndarray:
    rows, spare = list(values.copy()), np.empty_like(values[0])
    for low, high in _comparisons(len(rows)):
        np.minimum(rows[low], rows[high], out=spare)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low], spare = spare, rows[low]
    return np.stack(rows)


@cache
def _comparisons(size: int) -> tuple[tuple[int, int], ...]:
    """Batcher's odd-even merge sort for the next power of two, without the absent rows."""

    def merge(places: range) -> Iterator[tuple[int, int]]:
        if len(places) == 2:
            yield places[0], places[1]
            return
        yield from merge(places[::2])
        yield from merge(places[1::2])
        yield from zip(places[1:-1:2], places[2::2], strict=True)

    def sort(places: range) -> Iterator[tuple[int, int]]:
        if len(places) > 1:
            yield from sort(places[: len(places) // 2])
            yield from sort(places[len(places) // 2 :])
            yield from merge(places)

    return tuple(pair for pair in sort(range(1 << (size - 1).bit_length())) if pair[1] < size)
