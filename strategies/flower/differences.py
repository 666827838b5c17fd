"""Replies' tensors as a matrix of updates, read where they lie."""

import bisect
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from strategies.layout import Kind, Layout
from strategies.matrix import Matrix
from strategies.threads import in_parallel

_SUM_COLUMNS = 1 << 17


class Differences(Matrix):
    """Clients' tensors minus the global ones, subtracted only as they are read.

    Each of `models`, and `base`, holds one flat tensor for each entry of the layout.
    """

    def __init__(self, models: list[list[Tensor]], base: list[Tensor], layout: Layout) -> None:
        super().__init__(len(models), layout.size, layout.dtype, torch.device("cpu"))
        self.models, self.base, self.layout = models, base, layout
        self._stops = [entry.stop for entry in layout.entries]
        # Whether a tensor needs no conversion, in the global model and in every reply.
        self._plain = [
            all(tensor.dtype is self.dtype for tensor in tensors)
            for tensors in zip(base, *models, strict=True)
        ]

    def select(self, rows: Sequence[int]) -> Matrix:
        return Differences([self.models[row] for row in rows], self.base, self.layout)

    def columns(self, start: int, stop: int) -> Tensor:
        block = torch.empty(self.rows, stop - start, dtype=self.dtype)
        for index, inside, place in self._pieces(start, stop):
            target = block[:, place]
            if self._plain[index]:
                torch.stack([model[index][inside] for model in self.models], out=target)
                target -= self.base[index][inside]
                continue
            for row, model in zip(target, self.models, strict=True):
                row.copy_(self._difference(index, model[index][inside], inside))
        return block

    def surely_finite(self) -> bool:
        def square(model: list[Tensor]) -> float:
            tensors = (tensor.to(self.dtype) for tensor in model)
            return sum(float(tensor.dot(tensor)) for tensor in tensors)

        # A difference's square is at most twice the sum of the two squares.
        return math.isfinite(2 * sum(in_parallel(square, [self.base, *self.models])))

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = torch.zeros(self.width, dtype=self.dtype)
        terms = [term for term in zip(weights.tolist(), self.models, strict=True) if term[0]]

        def accumulate(start: int) -> None:
            # A short stretch of the sum, and its scratch, stay in the cache over all the replies.
            for index, inside, place in self._pieces(start, start + _SUM_COLUMNS):
                stretch = total[start:][place]
                scratch, base = torch.empty_like(stretch), self.base[index][inside]
                for factor, model in terms:
                    if self._plain[index]:
                        torch.sub(model[index][inside], base, out=scratch)
                    else:
                        scratch.copy_(self._difference(index, model[index][inside], inside))
                    stretch.add_(scratch, alpha=factor)

        in_parallel(accumulate, range(0, self.width, _SUM_COLUMNS))
        return total

    def _pieces(self, start: int, stop: int) -> Iterable[tuple[int, slice, slice]]:
        """For each tensor that the columns cross: its index, where in it, and where in them."""
        for index in range(bisect.bisect_right(self._stops, start), len(self._stops)):
            entry = self.layout.entries[index]
            if entry.start >= stop:
                return
            low, high = max(start, entry.start), min(stop, entry.stop)
            inside = slice(low - entry.start, high - entry.start)
            yield index, inside, slice(low - start, high - start)

    def _difference(self, index: int, values: Tensor, inside: slice) -> Tensor:
        dtype = self.dtype
        if self.layout.entries[index].kind is Kind.INTEGER_BUFFER:
            dtype = torch.float64 if values.is_floating_point() else torch.int64
        return values.to(dtype) - self.base[index][inside].to(dtype)
