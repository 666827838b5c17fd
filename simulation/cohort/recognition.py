"""Recognising a module as a chain of layers, from the torch functions that it calls.

Modules, functional calls and hooks all come down to those functions, so the way in which a model
is written does not matter.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulation.cohort import dropout
from simulation.cohort.convolutions import Convolution, Pair
from simulation.cohort.interception import Function, Interception
from simulation.cohort.layers import Bias, Layer, Linear
from simulation.cohort.norms import BatchNorm, Count, GroupNorm
from simulation.cohort.stateless import (
    Dropout,
    MaxPool,
    PerChannel,
    PerExample,
    Pointwise,
    Relu,
    Reshape,
    Tanh,
)
from simulation.cohort.trainer import Unbatchable


def _named(names: str) -> set[Function]:
    owners = (torch, Tensor, F)
    return {getattr(o, name) for o in owners for name in names.split() if hasattr(o, name)}


_QUERIES = _named("size dim numel __len__ is_floating_point")
_ATTRIBUTES = (Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device)
_RELUS, _TANHS = _named("relu relu_"), _named("tanh")
_RESHAPES = _named("view reshape flatten unflatten squeeze unsqueeze contiguous")
_RISING = _named("sigmoid elu selu leaky_relu relu6")
"""These keep the order of their inputs, unless they are given a negative slope."""
_POINTWISE = _RISING | _named(
    "gelu silu mish celu hardtanh hardswish softplus add sub mul div float to"
)
_POOLS = _named(
    "max_pool1d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d "
    "adaptive_max_pool1d adaptive_max_pool2d"
)
_ALONG_AXES = _named("softmax log_softmax mean sum amax")
_REORDERS = _named("transpose permute")


def recognise(model: nn.Module, inputs: Tensor) -> tuple[list[Layer], int]:
    """The layers that `model` applies to a batch like `inputs`, or raise `Unbatchable`.

    Beside them stand the bytes of an example's largest activation.
    """
    chains = []
    # What depends on the size of the batch shows as a difference between the two.
    for size in (2, 3):
        recorder = _Recorder(model, inputs[[0] * size])
        with buffers_kept(model), torch.enable_grad(), recorder:
            if model(recorder.current) is not recorder.current:
                raise Unbatchable("its output is not that of its last layer")
        chains.append(recorder.layers)
    if chains[0] != chains[1]:
        raise Unbatchable("its layers depend on the size of the batch")
    if unused := [name for name, p in recorder.unused.values() if p.requires_grad]:
        raise Unbatchable(f"no layer uses {unused[0]}")
    return recorder.layers, recorder.largest


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Leave the model's buffers as they were before a trial."""
    first = {name: buffer.clone() for name, buffer in model.named_buffers()}
    try:
        yield
    finally:
        for name, buffer in first.items():
            model.get_buffer(name).copy_(buffer)


class _Recorder(Interception):
    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self.current, self.largest = inputs, 1
        self.layers: list[Layer] = []
        named = (*model.named_parameters(), *model.named_buffers())
        self.unused = {id(tensor): (name, tensor) for name, tensor in named}
        self.constants = {id(buffer) for buffer in model.buffers()}

    def call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func in _QUERIES or any(getattr(func, "__self__", None) is a for a in _ATTRIBUTES):
            return func(*args, **kwargs)
        if func is Tensor.add_ and not kwargs and self._counts(*args):
            self.layers.append(Count(self._claim(args[0])))
            return args[0]
        chained = args and args[0] is self.current and torch.is_grad_enabled()
        # Never in place: a layer's input may be the client's own data.
        kwargs = {name: value for name, value in kwargs.items() if name != "inplace"}
        result = func(*args, **kwargs)
        if not (chained and self._add(func, tuple(args[1:]), kwargs, result)):
            raise Unbatchable(f"it calls {getattr(func, '__name__', func)} outside a plain chain")
        self.current, self.largest = result, max(self.largest, result.nbytes // len(result))
        return result

    def _counts(self, buffer: Tensor, amount: object) -> bool:
        counter = id(buffer) in self.constants and buffer.dtype is torch.int64
        return counter and isinstance(amount, int) and amount == 1

    def _add(
        self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> bool:
        """Add the layers of one call, if it is of a known kind."""
        if not isinstance(result, Tensor) or result.shape[:1] != self.current.shape[:1]:
            return False
        if func is F.linear and result.ndim == 2:
            self._linear(*args, **kwargs)
        elif (func, result.ndim) in ((F.conv1d, 3), (F.conv2d, 4)):
            self._convolution(*args, **kwargs)
        elif func is F.batch_norm:
            self._batch_norm(*args, **kwargs)
        elif func is F.group_norm:
            self._group_norm(*args, **kwargs)
        elif func is F.layer_norm and result.ndim == 2 and len(args[0]) == 1:
            self._group_norm(1, *args[1:], **kwargs)
        elif func is F.max_pool2d and result.ndim == 4:
            self._max_pool(*args, **kwargs)
        elif func in _RELUS:
            self.layers.append(Relu())
        elif func in _TANHS and result.dtype is self.current.dtype:
            self.layers.append(Tanh())
        elif func in _RESHAPES and result.dtype is self.current.dtype:
            self.layers.append(Reshape(tuple(result.shape[1:])))
        elif func in dropout.FUNCTIONS:
            if kwargs["training"] and kwargs["p"]:
                site = sum(isinstance(layer, Dropout) for layer in self.layers)
                self.layers.append(Dropout(func, kwargs["p"], site))
        elif kind := self._kind(func, args, kwargs, result):
            self.layers.append(kind(func, args, kwargs))
        else:
            return False
        return True

    def _kind(
        self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tensor
    ) -> type[PerExample] | None:
        """The layer for a function that treats each example alone and has nothing to train."""
        for tensor in (a for a in (*args, *kwargs.values()) if isinstance(a, Tensor)):
            if id(tensor) not in self.constants:
                return None
            self.unused.pop(id(tensor), None)  # No later layer may change it.
        rank = self.current.ndim
        if func in _POINTWISE:
            return Pointwise if result.shape == self.current.shape else PerExample
        if func in _POOLS:
            return PerChannel if func.__name__.endswith(f"{rank - 2}d") else PerExample
        given = args[0] if args else kwargs.get("dim")
        if func in _REORDERS and not isinstance(given, Sequence):
            given = args
        axes = [axis % rank for axis in _each(given)]
        if func.__name__ == "permute":
            return PerExample if axes[:1] == [0] else None
        return PerExample if func in _ALONG_AXES | _REORDERS and axes and all(axes) else None

    def _linear(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weighted(Linear(self._claim(weight)), bias)

    def _convolution(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | Pair = 1,
        padding: int | Pair | str = 0,
        dilation: int | Pair = 1,
        groups: int = 1,
    ) -> None:
        def pair(value: int | Sequence[int], across: int) -> Pair:
            return _pair(value) if weight.ndim == 4 else (across, _pair(value)[1])

        name, dilation = self._claim(weight), pair(dilation, 1)
        if isinstance(padding, str):
            spans = [d * (k - 1) for d, k in zip(dilation, pair(weight.shape[2:], 1), strict=True)]
            if padding == "same" and any(span % 2 for span in spans):
                raise Unbatchable(f"the padding for {name} is uneven")
            padding = (spans[0] // 2, spans[1] // 2) if padding == "same" else 0
        self._weighted(Convolution(name, pair(stride, 1), pair(padding, 0), dilation, groups), bias)

    def _weighted(self, layer: Layer, bias: Tensor | None) -> None:
        self.layers += [layer] if bias is None else [layer, Bias(self._claim(bias))]

    def _batch_norm(
        self,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        **settings: Any,
    ) -> None:
        mean, variance = (b if b is None else self._claim(b) for b in (running_mean, running_var))
        self.layers = [
            replace(layer, whole=True) if isinstance(layer, Convolution) else layer
            for layer in self.layers
        ]
        self.layers.append(BatchNorm(self._affine(weight, bias), (mean, variance), **settings))

    def _group_norm(
        self, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> None:
        self.layers.append(GroupNorm(self._affine(weight, bias), groups, eps))

    def _affine(self, weight: Tensor | None, bias: Tensor | None) -> dict[str, str]:
        given = {"weight": weight, "bias": bias}
        return {role: self._claim(tensor) for role, tensor in given.items() if tensor is not None}

    def _claim(self, tensor: Tensor) -> str:
        if id(tensor) not in self.unused:
            raise Unbatchable("a layer's weights are computed or tied")
        self.constants.discard(id(tensor))
        return self.unused.pop(id(tensor))[0]

    def _max_pool(self, kernel_size: int | Pair, stride: int | Pair | None, **rest: Any) -> None:
        """Add it ahead of the layers that commute with a maximum, which then have less to do."""
        place = len(self.layers)
        while place and _keeps_order(self.layers[place - 1]):
            place -= 1
        sides = (kernel_size, stride or kernel_size, rest["padding"], rest["dilation"])
        window, stride, padding, dilation = map(_pair, sides)
        self.layers.insert(place, MaxPool(window, stride, padding, dilation, rest["ceil_mode"]))


def _keeps_order(layer: Layer) -> bool:
    """Whether the largest value in each channel is still the largest after the layer."""
    if isinstance(layer, Pointwise):
        slopes = (*layer.args, *layer.kwargs.values())
        return layer.function in _RISING and all(slope >= 0 for slope in slopes)
    if isinstance(layer, Dropout):
        return layer.function is F.dropout2d
    return isinstance(layer, Bias | Relu | Tanh)


def _each(axes: object) -> list[int]:
    found: list[Any] = list(axes) if isinstance(axes, Sequence) else [axes]
    return found if all(isinstance(axis, int) for axis in found) else []


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
