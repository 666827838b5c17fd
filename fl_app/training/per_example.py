"""The sum of a batch's per-example gradients, each clipped: the costly part of DP-SGD."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.grad_sample.functorch import ft_compute_per_sample_gradient, prepare_layer
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.grad import conv2d_weight
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from fl_app.tasks.task import Task, forward, overrides
from fl_app.training.image_memory import NARROW, ImageMemory, as_one_image
from strategies.layout import Layout, Weights
from strategies.matrix import Dense
from strategies.privacy.clipping import clip_factors

Batch = tuple[Any, Tensor]
Call = tuple[nn.Module, list[Tensor], Tensor]

# Up to here, a copy in float64 costs less than the calls that do without one.
_FEW_NUMBERS = 1 << 17


class OneByOne:
    """A pass for each example. Slow, and right for any model, even one that mixes a batch."""

    def __init__(self, task: Task, model: nn.Module, layout: Layout) -> None:
        self.task, self.model, self.layout = task, model, layout
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def add(self, batch: Batch, clip: float, total: Weights) -> None:
        """Add the clipped gradients to `total`, by name. One that is not finite adds nothing."""
        for row in range(len(batch[1])):
            inputs, target = rows_of(batch, slice(row, row + 1))
            loss = self.task.loss(forward(self.model, inputs), target)
            parts = torch.autograd.grad(loss, list(self.trained.values()), materialize_grads=True)
            gradient = torch.cat([part.to_dense().flatten() for part in parts])
            if factor := float(clip_factors(gradient.double().norm(), clip)):
                for name, part in self.layout.split(gradient.to(self.layout.dtype)).items():
                    total[name].add_(part, alpha=factor)


class Layerwise(OneByOne):
    """One pass a batch, with Opacus's per-example gradient of each layer.

    The batch's own gradient is never made. Nor is a dense layer's for each example: that is an
    outer product, whose norm and weighted sum follow from its two factors (Goodfellow 2015).
    """

    def __init__(self, task: Task, model: nn.Module, layout: Layout) -> None:
        super().__init__(task, model, layout)
        self._layers = list(dict.fromkeys(_layers(model)))
        self._images, self._any_strides = ImageMemory(model), True
        self._names: dict[Tensor, str] = {
            parameter: name for name, parameter in self.trained.items()
        }
        for layer in self._layers:
            if type(layer) not in GradSampleModule.GRAD_SAMPLERS:
                prepare_layer(layer)

    def add(self, batch: Batch, clip: float, total: Weights) -> None:
        whole, factored = self._gradients(batch)
        # A dense layer's bias has the gradient that is also a factor of its weight's.
        squares_of = functools.cache(_squares)
        squares = [squares_of(gradient) for gradient in whole.values()]
        squares += [squares_of(back) * squares_of(inputs) for back, inputs in factored.values()]
        norms, dtype = sum(squares[1:], squares[0]).sqrt(), self.layout.dtype
        if not math.isfinite(norms.sum()):  # Zero times NaN would spoil the others' sum.
            return super().add(batch, clip, total)
        factors = clip_factors(norms, clip).to(dtype)
        for name, gradient in whole.items():
            total[name].view(-1).addmv_(gradient.reshape(len(factors), -1).T.to(dtype), factors)
        for name, (back, inputs) in factored.items():
            total[name].addmm_(back.T * factors, inputs.to(dtype))
        return None

    def _gradients(
        self, batch: Batch
    ) -> tuple[dict[str, Tensor], dict[str, tuple[Tensor, Tensor]]]:
        """By parameter: `[examples, ...]` gradients, and those that are left as two factors."""
        whole: dict[str, list[Tensor]] = defaultdict(list)
        pairs: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for layer, inputs, back in self._trace(batch):
            if len(back) != len(batch[1]):
                raise ValueError(f"a {type(layer).__name__} does not have one row an example")
            if type(layer) is nn.Linear and back.ndim == 2:
                found = {layer.bias: back}
                if layer.weight in self._names:
                    pairs[self._names[layer.weight]].append((back, inputs[0]))
            elif type(layer) is nn.Conv2d and _plainly_padded(layer):
                found = _convolution_gradients(layer, inputs[0], back)
            else:
                samplers = GradSampleModule.GRAD_SAMPLERS
                sampler = samplers.get(type(layer), ft_compute_per_sample_gradient)
                found = sampler(
                    layer, [tensor.contiguous() for tensor in inputs], back.contiguous()
                )
            for parameter in found.keys() & self._names.keys():
                whole[self._names[parameter]].append(found[parameter])
        for name in [name for name, uses in pairs.items() if len(uses) > 1 or name in whole]:
            whole[name] += [b[:, :, None] * a[:, None] for b, a in pairs.pop(name)]
        summed = {name: sum(whole[name][1:], whole[name][0]) for name in sorted(whole)}
        return summed, {name: uses[0] for name, uses in pairs.items()}

    def _trace(self, batch: Batch) -> list[Call]:
        """Each call of a layer, with its inputs and the summed loss's gradient at its output."""
        if self._any_strides:
            with suppress(RuntimeError):  # A model that calls `view` on its images.
                return self._pass(batch, any_strides=True)
        calls = self._pass(batch, any_strides=False)
        self._any_strides = False
        return calls

    def _pass(self, batch: Batch, *, any_strides: bool) -> list[Call]:
        calls: list[tuple[nn.Module, list[Tensor]]] = []
        edges: list[GradientEdge] = []

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if output.requires_grad:
                # An in-place layer after a view would take the view out of the graph.
                output = output.clone() if output._is_view() else output
                calls.append((layer, [tensor.detach() for tensor in inputs]))
                edges.append(get_gradient_edge(output))
            return output

        hooks = self._images.attach(any_strides=any_strides)
        hooks += [layer.register_forward_hook(note) for layer in self._layers]
        try:
            loss = self._summed_loss(forward(self.model, batch[0]), batch[1])
        finally:
            for hook in hooks:
                hook.remove()
        backs = torch.autograd.grad(loss, edges, allow_unused=True)
        return [(*call, back) for call, back in zip(calls, backs, strict=True) if back is not None]

    def _summed_loss(self, output: Any, target: Tensor) -> Tensor:
        if target.ndim == 1 and not overrides(self.task, "loss"):
            return F.cross_entropy(output, target, reduction="sum")
        # A loss that is weighted or normalised over the batch would tie the examples together.
        leaves, form = tree_flatten(output)
        rows = zip(*(leaf.split(1) for leaf in leaves), target.split(1), strict=True)
        losses = [self.task.loss(tree_unflatten(row[:-1], form), row[-1]) for row in rows]
        return torch.stack(losses).sum()


def rows_of(batch: Batch, rows: slice) -> Batch:
    """Some examples of a batch."""
    part: Batch = tree_map_only(Tensor, lambda tensor: tensor[rows], batch)
    return part


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that own trained parameters. One that Opacus has no rule for is taken whole."""
    if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
        yield module
        if type(module) not in GradSampleModule.GRAD_SAMPLERS:
            return
    for child in module.children():
        yield from _layers(child)


def _plainly_padded(layer: nn.Conv2d) -> bool:
    return layer.padding_mode == "zeros" and not isinstance(layer.padding, str)


def _convolution_gradients(layer: nn.Conv2d, inputs: Tensor, back: Tensor) -> dict[Any, Tensor]:
    """As one convolution with a group for each example, which is quicker than unfolding."""
    count, (filters, *kernel) = len(back), layer.weight.shape
    narrow = inputs.is_cpu and kernel[0] < NARROW
    weight = conv2d_weight(
        as_one_image(inputs, channels_last=narrow),
        (count * filters, *kernel),
        as_one_image(back, channels_last=narrow),
        layer.stride,
        layer.padding,
        layer.dilation,
        count * layer.groups,
    ).contiguous()
    return {layer.weight: weight.unflatten(0, (count, filters)), layer.bias: back.sum((2, 3))}


def _squares(rows: Tensor) -> Tensor:
    """Each row's squared norm, in float64."""
    rows = rows.reshape(len(rows), -1)
    if rows.numel() <= _FEW_NUMBERS:
        norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float64)
        return norms.square()
    return Dense(rows.to(torch.promote_types(rows.dtype, torch.float32))).norms().square()
