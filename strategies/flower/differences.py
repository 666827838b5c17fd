"""Replies' tensors as a matrix of updates, read where they lie."""

import bisect
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from strategies.layout import Kind, Layout
from strategies.matrix import Matrix
from strategies.threads import in_parallel

# A sum takes this many rows and columns at a time, which stay in the cache.
_SUM_ROWS, _SUM_COLUMNS = 4, 1 << 18


class Differences(Matrix):
    """Clients' tensors minus the global ones, subtracted only as they are read.

    Each of `models`, and `base`, holds one flat tensor for each entry of the layout.
    """

    gathered = True

    def __init__(self, models: list[list[Tensor]], base: list[Tensor], layout: Layout) -> None:
        super().__init__(len(models), layout.size, layout.dtype, torch.device("cpu"))
        self.models, self.base, self.layout = models, base, layout
        self._stops = [entry.stop for entry in layout.entries]
        # The tensors that need no conversion, in NumPy, which has less overhead on short slices.
        self._plain = {
            index: [tensor.numpy() for tensor in tensors]
            for index, tensors in enumerate(zip(*models, base, strict=True))
            if all(tensor.dtype is self.dtype for tensor in tensors)
        }

    def select(self, rows: Sequence[int]) -> Matrix:
        return Differences([self.models[row] for row in rows], self.base, self.layout)

    def columns(self, start: int, stop: int) -> Tensor:
        block = self.empty(self.rows, stop - start)
        return self._write(range(self.rows), start, block)

    def surely_finite(self) -> bool:
        def square(model: list[Tensor]) -> float:
            tensors = (tensor.to(self.dtype) for tensor in model)
            return sum(float(tensor.dot(tensor)) for tensor in tensors)

        # A difference's square is at most twice the sum of the two squares.
        return math.isfinite(2 * sum(in_parallel(square, [self.base, *self.models])))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = self.empty(self.width)
        rows = weights.nonzero()[:, 0].tolist()
        factors = weights[rows].to(total).split(_SUM_ROWS)

        def accumulate(start: int) -> None:
            stretch = total[start : start + _SUM_COLUMNS].zero_()
            scratch = self.empty(_SUM_ROWS, len(stretch))
            for first, factor in zip(range(0, len(rows), _SUM_ROWS), factors, strict=False):
                group = rows[first : first + _SUM_ROWS]
                stretch.addmv_(self._write(group, start, scratch[: len(group)]).T, factor)

        in_parallel(accumulate, range(0, self.width, _SUM_COLUMNS))
        return total

    @np.errstate(over="ignore", invalid="ignore")
    def _write(self, rows: Sequence[int], start: int, block: Tensor) -> Tensor:
        """Fill `block` with the given rows, from column `start` on."""
        stop, values = start + block.shape[1], block.numpy()
        for index in range(bisect.bisect_right(self._stops, start), len(self._stops)):
            entry = self.layout.entries[index]
            if entry.start >= stop:
                break
            low, high = max(start, entry.start), min(stop, entry.stop)
            inside = slice(low - entry.start, high - entry.start)
            targets = zip(rows, values[:, low - start : high - start], strict=True)
            if arrays := self._plain.get(index):
                base = arrays[-1][inside]
                for row, target in targets:
                    np.subtract(arrays[row][inside], base, out=target)
            else:
                for row, target in targets:
                    target[:] = self._difference(index, self.models[row][index][inside], inside)
        return block

    def _difference(self, index: int, values: Tensor, inside: slice) -> np.ndarray:
        dtype = self.dtype
        if self.layout.entries[index].kind is Kind.INTEGER_BUFFER:
            dtype = torch.float64 if values.is_floating_point() else torch.int64
        return (values.to(dtype) - self.base[index][inside].to(dtype)).numpy()
