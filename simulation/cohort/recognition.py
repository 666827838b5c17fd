"""Recognising a module as a chain of layers, from the torch functions that it calls.

Modules, functional calls and hooks all come down to those functions, so the way in which a model
is written does not matter.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from simulation.cohort import dropout
from simulation.cohort.convolutions import Convolution, Pair
from simulation.cohort.interception import Function, Interception
from simulation.cohort.layers import Bias, Dropout, Layer, Linear, PerExample, Relu, Reshape
from simulation.cohort.trainer import Unbatchable


def _named(names: str) -> set[Function]:
    owners = (torch, Tensor, F)
    return {getattr(o, name) for o in owners for name in names.split() if hasattr(o, name)}


_QUERIES = _named("size dim numel __len__ is_floating_point")
_ATTRIBUTES = (Tensor.shape, Tensor.ndim, Tensor.dtype, Tensor.device)
_RELUS = _named("relu relu_")
_RESHAPES = _named("view reshape flatten unflatten squeeze unsqueeze contiguous")
_SOFTMAXES = _named("softmax log_softmax")
_PER_EXAMPLE = _named(
    "tanh sigmoid gelu silu mish elu selu celu leaky_relu relu6 hardtanh hardswish softplus "
    "add sub mul div float to max_pool2d avg_pool2d adaptive_avg_pool2d adaptive_max_pool2d"
)


def recognise(model: nn.Module, inputs: Tensor) -> tuple[list[Layer], int]:
    """The layers that `model` applies to a batch like `inputs`, or raise `Unbatchable`.

    Beside them stand the bytes of an example's largest activation.
    """
    chains = []
    # What depends on the size of the batch shows as a difference between the two.
    for size in (2, 3):
        recorder = _Recorder(model, inputs[[0] * size])
        with torch.enable_grad(), recorder:
            if model(recorder.current) is not recorder.current:
                raise Unbatchable("its output is not that of its last layer")
        chains.append(recorder.layers)
    if chains[0] != chains[1]:
        raise Unbatchable("its layers depend on the size of the batch")
    if unused := [name for name, p in recorder.unused.values() if p.requires_grad]:
        raise Unbatchable(f"no layer uses {unused[0]}")
    return recorder.layers, recorder.largest


class _Recorder(Interception):
    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        super().__init__()
        self.current, self.largest = inputs, 1
        self.layers: list[Layer] = []
        self.unused = {id(p): (name, p) for name, p in model.named_parameters()}
        self.constants = {id(buffer) for buffer in model.buffers()}

    def call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func in _QUERIES or any(getattr(func, "__self__", None) is a for a in _ATTRIBUTES):
            return func(*args, **kwargs)
        chained = args and args[0] is self.current and torch.is_grad_enabled()
        # Never in place: a layer's input may be the client's own data.
        kwargs = {name: value for name, value in kwargs.items() if name != "inplace"}
        result = func(*args, **kwargs)
        if not (chained and self._add(func, tuple(args[1:]), kwargs, result)):
            raise Unbatchable(f"it calls {getattr(func, '__name__', func)} outside a plain chain")
        self.current, self.largest = result, max(self.largest, result.nbytes // len(result))
        return result

    def _add(
        self, func: Function, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> bool:
        """Add the layers of one call, if it is of a known kind."""
        if not isinstance(result, Tensor) or result.shape[:1] != self.current.shape[:1]:
            return False
        if func is F.linear and result.ndim == 2:
            self._linear(*args, **kwargs)
        elif func is F.conv2d and result.ndim == 4:
            self._convolution(*args, **kwargs)
        elif func in _RELUS:
            self.layers.append(Relu())
        elif func in _RESHAPES and result.dtype is self.current.dtype:
            # Ahead of a rectifier, which is fast only if its values and errors lie alike in memory.
            place = len(self.layers) - (self.layers[-1:] == [Relu()])
            self.layers.insert(place, Reshape(tuple(result.shape[1:])))
        elif func in dropout.FUNCTIONS:
            if kwargs["training"] and kwargs["p"]:
                site = sum(isinstance(layer, Dropout) for layer in self.layers)
                self.layers.append(Dropout(func, kwargs["p"], site))
        elif func is not F.max_pool2d or not self._pool(*args, **kwargs):
            tensors = [a for a in (*args, *kwargs.values()) if isinstance(a, Tensor)]
            axis = (args[0] if args else kwargs.get("dim")) if func in _SOFTMAXES else None
            known = func in _PER_EXAMPLE or (axis is not None and axis % result.ndim > 0)
            if not known or any(id(tensor) not in self.constants for tensor in tensors):
                return False
            self.layers.append(PerExample(func, args, kwargs))
        return True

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
        name, dilation = self._claim(weight), _pair(dilation)
        if isinstance(padding, str):
            spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
            if padding == "same" and any(span % 2 for span in spans):
                raise Unbatchable(f"the padding for {name} is uneven")
            padding = (spans[0] // 2, spans[1] // 2) if padding == "same" else 0
        self._weighted(Convolution(name, _pair(stride), _pair(padding), dilation, groups), bias)

    def _weighted(self, layer: Layer, bias: Tensor | None) -> None:
        self.layers += [layer] if bias is None else [layer, Bias(self._claim(bias))]

    def _claim(self, parameter: Tensor) -> str:
        if id(parameter) not in self.unused:
            raise Unbatchable("a layer's weights are computed or tied")
        return self.unused.pop(id(parameter))[0]

    def _pool(self, kernel_size: int | Pair, stride: int | Pair | None = None, **rest: Any) -> bool:
        """Join max pooling to its convolution, ahead of layers that then have less to do."""
        side, other = _pair(kernel_size)
        tiling = side == other and _pair(stride or side) == (side, side)
        if not tiling or rest["ceil_mode"] or _pair(rest["padding"]) != (0, 0):
            return False
        for place, layer in reversed(list(enumerate(self.layers))):
            if isinstance(layer, Convolution) and layer.pool == 1:
                if _pair(rest["dilation"]) != (1, 1):
                    break
                self.layers[place] = replace(layer, pool=side)
                return True
            # These keep the order of the values in a channel, so they commute with a maximum.
            channels = isinstance(layer, Dropout) and layer.function is F.dropout2d
            if not (channels or isinstance(layer, Bias | Relu)):
                break
        return False


def _pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
