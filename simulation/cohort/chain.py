"""The engine for CPUs: a chain of known layers, each with its own way back."""

import numpy as np
import torch
from torch import Tensor, nn

from fl_app.tasks.task import Task
from simulation.cohort.descent import Descent
from simulation.cohort.lanes import in_lanes
from simulation.cohort.layers import Group
from simulation.cohort.lineup import Lineup
from simulation.cohort.losses import Losses
from simulation.cohort.parameters import Changes
from simulation.cohort.recognition import recognise
from strategies.layout import Layout, Weights
from strategies.matrix import Matrix

# A step of this many examples hides Python's overhead, if its activations still fit the cache.
_EXAMPLES, _ACTIVATION_BYTES = 512, 1 << 23
_CLIENTS = 25
_PARAMETERS = 1 << 24
_ADAM_COPIES = 6


class Chain:
    """Trains perceptrons and convolutional networks, however they are written."""

    name = "a chain of batched layers"

    def __init__(
        self, task: Task, model: nn.Module, layout: Layout, descent: Descent, inputs: Tensor
    ) -> None:
        self.losses, self.layout, self.descent = Losses(task), layout, descent
        self.layers, self.largest = recognise(model, inputs)
        self.frozen = {n: p.data for n, p in model.named_parameters() if not p.requires_grad}
        self.buffers = dict(model.named_buffers())

    def width(self, batch: int) -> int:
        held = self.layout.size * (1 if self.descent.linear else _ADAM_COPIES)
        examples = min(_EXAMPLES, _ACTIVATION_BYTES // self.largest)
        return max(1, min(_CLIENTS, examples // batch, _PARAMETERS // held))

    @torch.no_grad()
    def train(self, weights: Weights, lineup: Lineup) -> tuple[Matrix, Tensor]:
        for name in self.buffers.keys() & weights.keys():
            self.buffers[name].copy_(weights[name])
        corrections = {} if lineup.corrections is None else self.layout.split(lineup.corrections)
        group = Group(lineup, self.descent, weights, self.frozen | self.buffers, corrections)
        totals, untrained = lineup.like.new_zeros(len(lineup.jobs)), 0
        for group.step, group.clients in enumerate(np.count_nonzero(lineup.sizes, axis=1).tolist()):
            clients = slice(group.clients)
            values, target = lineup.batch(group.step, clients)
            ways_back = []
            for layer in self.layers:
                values, backward = layer(values, group)
                ways_back.append(backward)
                if group.step == 0 and not group.changes:
                    untrained = len(ways_back)
            output = in_lanes(values, group.clients)
            losses, errors = self.losses(output, target, lineup.sizes[group.step, clients])
            totals[clients].add_(losses)
            values = in_lanes(errors, len(values))
            while len(ways_back) > untrained:
                values = ways_back.pop()(values, len(ways_back) > untrained)
        travelling = {name: own for name, own in group.buffers.items() if name in weights}
        return Changes(group.changes | travelling, self.layout, len(lineup.jobs)), totals
