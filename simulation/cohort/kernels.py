"""Quicker CPU kernels for models that are trained client by client.

They are swapped in at torch's dispatcher, which is the only place that also sees the products and
the dropout inside attention, and those of the backward pass.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fl_app.tasks.task import Task
from fl_app.training.jobs import Job
from fl_app.training.per_client import PerClientTrainer
from simulation.cohort.products import is_large, product
from strategies.layout import Layout

# Fewer numbers than this are not worth a generator of their own.
_LEAST_MASK = 1 << 12
_BERNOULLI = torch.library.get_kernel("aten::bernoulli_.float", "CPU")
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Kernels:
    """Large matrix products through oneDNN, and large dropout masks from NumPy."""

    def __init__(self, rehearse: Callable[[], object]) -> None:
        """Note the shapes that a typical step uses: oneDNN compiles code for each that it meets."""
        self._shapes: set[tuple[int, ...]] = set()
        self._learning, self._masks = True, False
        with self.installed():
            rehearse()
        self._learning = False

    @property
    def useful(self) -> bool:
        """Whether that step had any work for them."""
        return bool(self._shapes) or self._masks

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Stand in for torch's kernels, in the whole process, for the length of a block."""
        kernels = {"mm": self._mm, "addmm": self._addmm, "bernoulli_.float": self._bernoulli}
        with torch.library._scoped_library("aten", "IMPL") as library:
            with warnings.catch_warnings(action="ignore"):  # That they replace others.
                for name, kernel in kernels.items():
                    library.impl(name, kernel, "CPU", allow_override=True)
            yield

    def _takes(self, left: Tensor, right: Tensor) -> bool:
        shape = (*left.shape, *right.shape)
        if self._learning and len(shape) == 4 and shape[1] == shape[2] and is_large(left, right):
            self._shapes.add(shape)
        return shape in self._shapes and left.dtype is right.dtype is torch.float32

    def _mm(self, left: Tensor, right: Tensor) -> Tensor:
        if self._takes(left, right):
            return product(left, right)
        return torch.mm(left, right, out=left.new_empty(0))

    def _addmm(self, bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
        if not scales and self._takes(left, right):
            return product(left, right).add_(bias)
        return torch.addmm(bias, left, right, **scales, out=left.new_empty(0))

    def _bernoulli(self, mask: Tensor, p: float = 0.5, generator: Any = None) -> Tensor:
        if mask.numel() < _LEAST_MASK or not 0 < p < 1:
            _BERNOULLI.call_boxed(_CPU, mask, p, generator=generator)
            return mask
        self._masks = True
        seed = int(torch.randint(2**62, (), generator=generator))
        bits = np.random.SFC64(seed).random_raw((mask.numel() + 1) // 2).view(np.uint32)
        kept = bits[: mask.numel()] < int(p * 2**32)
        return mask.copy_(torch.from_numpy(kept.view(np.uint8)).view(mask.shape))


class KernelTrainer(PerClientTrainer):
    """The per-client trainer, on those kernels."""

    def __init__(self, task: Task, model: nn.Module, layout: Layout, kernels: Kernels) -> None:
        super().__init__(task, model, layout)
        self.kernels = kernels

    def _steps(self, job: Job, optimizer: Optimizer) -> float | None:
        with self.kernels.installed():
            return super()._steps(job, optimizer)
