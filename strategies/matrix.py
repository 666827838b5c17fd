"""Clients' updates as a matrix with one row a client, which need never be in memory whole."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from strategies import memory
from strategies.threads import in_parallel

T = TypeVar("T")

BLOCK_ELEMENTS = 1 << 21
"""The size of a column block: large enough to hide the overhead of gathering it from every row."""
TILE_ELEMENTS = 1 << 19
"""Work on a block goes by tiles of this size, whose temporaries stay in the cache."""

# A float32 sum of squares over a long row drifts. Over runs this short, joined in float64, it is
# good to about 1e-6, which is what clipping relies on.
_NORM_RUN = 256


class Matrix(ABC):
    """A `[rows, width]` matrix read in column blocks. Subclasses may compute its parts faster."""

    gathered = False
    """Whether `columns` always gives a copy, which this class may then write to."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> None:
        self.rows, self.width, self.dtype, self.device = rows, width, dtype, device

    @abstractmethod
    def columns(self, start: int, stop: int) -> Tensor:
        """Columns `start` to `stop` of every row. The caller must not write to them."""

    def empty(self, *shape: int) -> Tensor:
        """Room for so many of this matrix's numbers."""
        return memory.empty(shape, self.dtype, self.device)

    def dense(self) -> Tensor:
        """The whole matrix."""
        return self.columns(0, self.width)

    def select(self, rows: Sequence[int]) -> "Matrix":
        """The given rows alone."""
        index = torch.tensor(rows, dtype=torch.long, device=self.device)
        return Mapped(self, len(rows), lambda block: block[index])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """`weights @ matrix`. A NaN or Inf shows in the result, if its row has any weight."""
        weights = weights.to(self.device, self.dtype)
        return self.reduce_columns(lambda tile: weights @ tile)

    def norms(self, centre: Tensor | None = None) -> Tensor:
        """Each row's distance from `centre` or zero, in float64: finite if the row is."""

        def squares(block: Tensor, span: slice) -> Tensor:
            return _row_squares(block if centre is None else block - centre[span])

        return torch.stack(self.map_blocks(squares)).sum(0).sqrt()

    def surely_finite(self) -> bool:
        """True only if every norm is finite. For subclasses that can tell without the norms."""
        return False

    def gram(self) -> Tensor:
        """The rows' inner products, in float64 on the CPU, about an origin among the rows.

        Moving the origin keeps distances, and keeps small ones from drowning in rounding.
        """

        def summed(block: Tensor, _: slice) -> Tensor:
            lengths = torch.linalg.vector_norm(block, dim=1)
            typical = block[lengths.median(0).indices].clone()
            if float(lengths.max()) < longest:
                room = block if self.gathered else memory.empty_like(block)
                moved = torch.sub(block, typical, out=room)
            else:
                moved = block.double() - typical
            return sum(map(_products, _tiles(moved)), torch.zeros_like(total))

        # Moving the origin at most doubles a length, and no product exceeds the largest square.
        longest = math.sqrt(torch.finfo(self.dtype).max) / 4

        total = torch.zeros(self.rows, self.rows, dtype=torch.float64, device=self.device)
        for spans in _waves(self._spans()):
            for part in self._map(summed, spans):
                total += part
        return total.cpu()

    def reduce_columns(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """One number for each column, from a `function` that turns `[rows, k]` into `[k]`."""
        result = self.empty(self.width)

        def fill(block: Tensor, span: slice) -> None:
            result[span] = torch.cat([function(tile) for tile in _tiles(block)])

        self.map_blocks(fill)
        return result

    def map_blocks(self, function: Callable[[Tensor, slice], T]) -> list[T]:
        """`function(block, its columns)` for each column block, in order."""
        return self._map(function, self._spans())

    def _spans(self) -> list[slice]:
        elements = BLOCK_ELEMENTS * (1 if self.device.type == "cpu" else 64)
        step = max(_NORM_RUN, elements // max(self.rows, 1) // _NORM_RUN * _NORM_RUN)
        return [slice(s, min(s + step, self.width)) for s in range(0, max(self.width, 1), step)]

    def _map(self, function: Callable[[Tensor, slice], T], spans: Sequence[slice]) -> list[T]:
        def apply(span: slice) -> T:
            return function(self.columns(span.start, span.stop), span)

        return in_parallel(apply, spans) if self.device.type == "cpu" else list(map(apply, spans))


class Dense(Matrix):
    """A matrix held in one tensor."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(values.shape[0], values.shape[1], values.dtype, values.device)
        self.values = values

    def columns(self, start: int, stop: int) -> Tensor:
        return self.values[:, start:stop]

    def select(self, rows: Sequence[int]) -> Matrix:
        return Dense(self.values[list(rows)])

    def weighted_sum(self, weights: Tensor) -> Tensor:
        return weights.to(self.device, self.dtype) @ self.values

    def norms(self, centre: Tensor | None = None) -> Tensor:
        return _row_squares(self.values).sqrt() if centre is None else super().norms(centre)


class Stacked(Matrix):
    """Several matrices, one below another."""

    gathered = True

    def __init__(self, parts: Sequence[Matrix]) -> None:
        first = parts[0]
        super().__init__(sum(part.rows for part in parts), first.width, first.dtype, first.device)
        self.parts = parts

    def columns(self, start: int, stop: int) -> Tensor:
        blocks = [part.columns(start, stop) for part in self.parts]
        return torch.cat(blocks, out=self.empty(self.rows, stop - start))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        shares = weights.split([part.rows for part in self.parts])
        total = torch.zeros(self.width, dtype=self.dtype, device=self.device)
        for part, share in zip(self.parts, shares, strict=True):
            total += part.weighted_sum(share)
        return total


class Mapped(Matrix):
    """Another matrix with its rows changed, a block at a time."""

    def __init__(self, source: Matrix, rows: int, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(rows, source.width, source.dtype, source.device)
        self.source, self.function = source, function

    def columns(self, start: int, stop: int) -> Tensor:
        return self.function(self.source.columns(start, stop))


class Window(Matrix):
    """A range of another matrix's columns."""

    def __init__(self, source: Matrix, start: int, stop: int) -> None:
        super().__init__(source.rows, stop - start, source.dtype, source.device)
        self.source, self.start = source, start

    def columns(self, start: int, stop: int) -> Tensor:
        return self.source.columns(self.start + start, self.start + stop)


def _tiles(block: Tensor) -> Sequence[Tensor]:
    """A block's columns, in pieces that suit the cache."""
    if block.device.type != "cpu":
        return [block]
    # Never narrower than tall: a tile's inner products would be larger than the tile.
    return torch.split(block, max(TILE_ELEMENTS // len(block), len(block)), dim=1)


def _products(block: Tensor) -> Tensor:
    if block.device.type != "cpu":
        return block @ block.T
    # NumPy sees that the product is symmetric, and computes half of it.
    values = block.numpy()
    with np.errstate(over="ignore", invalid="ignore"):
        return torch.from_numpy(values @ values.T)


def _waves(spans: list[slice]) -> list[list[slice]]:
    # Each block of a Gram matrix gives rows² numbers: hold only a few blocks' worth at once.
    return [spans[start : start + 32] for start in range(0, len(spans), 32)]


def _row_squares(block: Tensor) -> Tensor:
    whole = block.shape[1] // _NORM_RUN * _NORM_RUN
    runs = block[:, :whole].unflatten(1, (whole // _NORM_RUN, _NORM_RUN))
    squares: Tensor = torch.linalg.vector_norm(runs, dim=2).double().square().sum(1)
    squares += block[:, whole:].double().square().sum(1)
    overflowed = squares.isinf()
    if overflowed.any():
        squares[overflowed] = block[overflowed].double().square().sum(1)
    return squares
