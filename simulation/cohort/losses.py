"""Each client's loss on its own rows of a padded batch, and the gradient of that loss."""

import contextlib
import functools

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from fl_app.tasks.examples import Rows
from fl_app.tasks.task import Task, overrides

_FEWEST_FOR_VMAP = 6


class Losses:
    """A task's loss for a group. The gradient is zero on the padding."""

    def __init__(self, task: Task) -> None:
        self._task, self._own = task, overrides(task, "loss")

    def __call__(self, output: Tensor, target: Tensor, sizes: Rows) -> tuple[Tensor, Tensor]:
        if not self._own and output.ndim == 3 and target.dtype is torch.int64 and target.ndim == 2:
            return _cross_entropy(output, target, tuple(sizes.tolist()))
        with torch.enable_grad():
            output = output.detach().requires_grad_()
            losses = self._each(output, target, sizes)
            (errors,) = torch.autograd.grad(losses.sum(), output)
        return losses.detach(), errors

    def _each(self, output: Tensor, target: Tensor, sizes: Rows) -> Tensor:
        if len(sizes) >= _FEWEST_FOR_VMAP and sizes.min() == output.shape[1]:
            with contextlib.suppress(RuntimeError):  # It branches on its data, say.
                losses: Tensor = vmap(self._task.loss)(output, target)
                return losses.flatten()
        batches = zip(output, target, sizes.tolist(), strict=True)
        return torch.stack([self._task.loss(o[:n], t[:n]) for o, t, n in batches]).flatten()


def _cross_entropy(output: Tensor, target: Tensor, sizes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    # With the classes in the middle, softmax runs along the examples, in vectors.
    logs, labels = output.mT.log_softmax(1), target.unsqueeze(1)
    shares, negated = _shares(sizes, logs.dtype)
    losses = logs.gather(1, labels).mul_(negated).sum((1, 2))
    return losses, logs.exp_().mul_(shares).scatter_add_(1, labels, negated).mT


@functools.lru_cache(64)
def _shares(sizes: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each example's share of its client's mean, as `[clients, 1, examples]`, and minus that."""
    counts = np.reshape(sizes, (-1, 1, 1))
    shares = torch.from_numpy((np.arange(max(sizes)) < counts) / counts).to(dtype)
    return shares, -shares
