"""The engine for CPUs: a chain of known layers, each with its own way back."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fl_app.tasks.examples import Rows
from fl_app.tasks.task import Task, overrides
from simulation.cohort.descent import Descent
from simulation.cohort.layers import Group
from simulation.cohort.lineup import Lineup
from simulation.cohort.parameters import Changes
from simulation.cohort.recognition import recognise
from strategies.layout import Layout, Weights
from strategies.matrix import Matrix

# A step of this many examples hides Python's overhead, and its activations still fit the cache.
_EXAMPLES = 512
_CLIENTS = 25
_PARAMETERS = 1 << 24
_IGNORED = -100


class Chain:
    """Trains perceptrons and convolutional networks, however they are written."""

    name = "a chain of batched layers"

    def __init__(
        self, task: Task, model: nn.Module, layout: Layout, descent: Descent, inputs: Tensor
    ) -> None:
        self.task, self.layout, self.descent = task, layout, descent
        self.layers = recognise(model, inputs)
        self.frozen = {n: p.data for n, p in model.named_parameters() if not p.requires_grad}
        self.buffers = dict(model.named_buffers())

    def width(self, batch: int) -> int:
        return max(1, min(_CLIENTS, _EXAMPLES // batch, _PARAMETERS // self.layout.size))

    @torch.no_grad()
    def train(self, weights: Weights, lineup: Lineup) -> tuple[Matrix, Tensor]:
        for name in self.buffers.keys() & weights.keys():
            self.buffers[name].copy_(weights[name])
        corrections = {} if lineup.corrections is None else self.layout.split(lineup.corrections)
        group = Group(lineup, self.descent, weights, self.frozen, corrections)
        totals, untrained = lineup.like.new_zeros(len(lineup.jobs)), 0
        for group.step, sizes in enumerate(lineup.sizes):
            clients = np.flatnonzero(sizes)
            values, target = lineup.batch(group.step, clients)
            ways_back = []
            for layer in self.layers:
                values, backward = layer(values, group)
                ways_back.append(backward)
                if group.step == 0 and not group.changes:
                    untrained = len(ways_back)
            losses, values = self._loss(values, target, sizes[clients])
            totals[: len(clients)] += losses
            while len(ways_back) > untrained:
                values = ways_back.pop()(values, len(ways_back) > untrained)
        return Changes(group.changes, self.layout, len(lineup.jobs)), totals

    def _loss(self, output: Tensor, target: Tensor, sizes: Rows) -> tuple[Tensor, Tensor]:
        """Each client's loss on its own rows, and the gradient, which is zero on the padding."""
        with torch.enable_grad():
            output = output.detach().requires_grad_()
            if overrides(self.task, "loss") or target.ndim != 2:
                batches = zip(output, target, sizes.tolist(), strict=True)
                losses = torch.stack([self.task.loss(o[:n], t[:n]) for o, t, n in batches])
            else:
                padding = torch.from_numpy(np.arange(target.shape[1]) >= sizes[:, None])
                target = target.long().masked_fill(padding, _IGNORED)
                # With the classes in the middle, softmax runs along the examples, in vectors.
                each = F.cross_entropy(output.mT, target, reduction="none", ignore_index=_IGNORED)
                losses = each.sum(1) / (target != _IGNORED).sum(1)
            (errors,) = torch.autograd.grad(losses.sum(), output)
        return losses.detach().flatten(), errors
