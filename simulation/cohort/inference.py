"""Evaluating a chain of layers with the cohort's kernels, which are faster than the module's."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from fl_app.tasks.examples import take, to_model
from fl_app.training.jobs import Job
from simulation.cohort.descent import Descent
from simulation.cohort.layers import Group, Layer
from simulation.cohort.lineup import Lineup
from simulation.cohort.norms import BatchNorm, Count
from simulation.cohort.recognition import recognise
from simulation.cohort.stateless import Dropout

_LANES = 8


class _InLanes(nn.Module):
    """Cuts a batch into parts, and takes them through the layers as if they were clients."""

    def __init__(self, model: nn.Module, inputs: Tensor, lineup: Lineup) -> None:
        super().__init__()
        self.model, self.shape, self.lineup = model, inputs.shape[1:], lineup
        self.layers, _ = recognise(model.eval(), inputs)

    def forward(self, *args: object, **kwargs: object) -> object:
        if kwargs or len(args) != 1 or getattr(args[0], "shape", ())[1:] != self.shape:
            return self.model(*args, **kwargs)
        (inputs,) = args
        assert isinstance(inputs, Tensor)
        weights = {name: parameter.data for name, parameter in self.model.named_parameters()}
        weights |= dict(self.model.named_buffers())
        group = Group(self.lineup, Descent(0), {}, weights, {}, clients=_LANES)
        padding = inputs[-1:].expand(-len(inputs) % _LANES, *self.shape)
        values = torch.cat([inputs, padding]) if len(padding) else inputs
        values = values.unflatten(0, (_LANES, -1))
        for layer in self.layers:
            values, _ = layer(values, group)
        return values.flatten(0, 1)[: len(inputs)]


def for_evaluation(model: nn.Module, sample: Job) -> nn.Module:
    """A module that gives the model's outputs in evaluation mode, whatever its weights are then."""
    like = next(model.parameters()).data
    if not like.is_cpu or like.dtype is not torch.float32:
        return model
    try:
        inputs, _ = to_model(take(sample.data, sample.batches[0]), like)
        lineup = Lineup([replace(sample, batches=sample.batches[:1])] * _LANES, like)
        lanes = _InLanes(model, inputs, lineup)
        with torch.no_grad():
            found, expected = lanes(inputs), model(inputs.clone())
            same = (found - expected).norm() <= 1e-4 * expected.norm()
    except Exception:  # Not a chain, whatever the reason.
        return model
    return lanes if same and all(map(_per_example, lanes.layers)) else model


def _per_example(layer: Layer) -> bool:
    return not (
        isinstance(layer, Dropout | Count) or (isinstance(layer, BatchNorm) and layer.training)
    )
