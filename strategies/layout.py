"""The map between a model's named tensors and the flat vector that stages work on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]
"""The tensors of a model that travel each round, by name, each in its own dtype."""

# A bare state dict does not say which tensors are buffers; these are torch's own names for them.
_STATISTICS = ("running_mean", "running_var")
# So many numbers are tested at a time, with a mask that stays in the cache.
_RUN = 1 << 18


class Kind(IntEnum):
    """What a tensor is. The flat vector holds the kinds in this order."""

    TRAINED = 0
    FLOAT_BUFFER = 1
    INTEGER_BUFFER = 2


@dataclass(frozen=True)
class Entry:
    """One tensor's place in the flat vector."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: Kind
    start: int
    stop: int


@dataclass(frozen=True)
class Layout:
    """Names, shapes and dtypes of what travels. Frozen tensors are absent; tied ones stand once."""

    entries: tuple[Entry, ...]

    @classmethod
    def of_module(cls, model: nn.Module, *, buffers: bool = True) -> Self:
        """Lay out a model's trained parameters and, if asked, the buffers in its state dict."""
        tagged = [(n, p.data, Kind.TRAINED) for n, p in model.named_parameters() if p.requires_grad]
        if buffers:
            saved = model.state_dict()
            tagged += [
                (name, buffer, _kind(buffer, trained=False))
                for name, buffer in model.named_buffers()
                if name in saved and not _is_mask(buffer)
            ]
        return cls._of(tagged)

    @classmethod
    def of_weights(cls, weights: Mapping[str, Tensor]) -> Self:
        """Lay out a bare state dict, telling buffers by their dtypes and names."""
        return cls._of(
            [
                (name, tensor, _kind(tensor, trained=not name.endswith(_STATISTICS)))
                for name, tensor in weights.items()
                if not _is_mask(tensor)
            ]
        )

    @classmethod
    def _of(cls, tagged: list[tuple[str, Tensor, Kind]]) -> Self:
        entries, start = [], 0
        for name, tensor, kind in sorted(tagged, key=lambda item: item[2]):
            if tensor.is_complex():
                raise ValueError(f"{name} is complex: only real tensors can be aggregated")
            stop = start + math.prod(tensor.shape)
            entries.append(Entry(name, tuple(tensor.shape), tensor.dtype, kind, start, stop))
            start = stop
        return cls(tuple(entries))

    @cached_property
    def size(self) -> int:
        """The length of the flat vector."""
        return self.entries[-1].stop if self.entries else 0

    @cached_property
    def trained(self) -> int:
        """The length of the vector's first part, which holds the trained parameters."""
        return max((e.stop for e in self.entries if e.kind is Kind.TRAINED), default=0)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The flat vector's dtype: never below float32, so half-precision sums stay right."""
        double = any(entry.dtype is torch.float64 for entry in self.entries)
        return torch.float64 if double else torch.float32

    @cached_property
    def nbytes(self) -> int:
        """The payload of one transfer of the model."""
        return sum((e.stop - e.start) * e.dtype.itemsize for e in self.entries)

    def tensors(self, model: nn.Module) -> Weights:
        """The model's own travelling tensors, not copies."""
        state = model.state_dict()
        return {entry.name: state[entry.name] for entry in self.entries}

    def load(self, model: nn.Module, weights: Weights) -> None:
        """Copy `weights` into the model."""
        for name, tensor in self.tensors(model).items():
            tensor.copy_(weights[name])

    def split(self, flat: Tensor) -> Weights:
        """Views by name into `[..., size]`, or into `[..., trained]` for the parameters alone."""
        return {
            entry.name: flat[..., entry.start : entry.stop].view((*flat.shape[:-1], *entry.shape))
            for entry in self.entries
            if entry.stop <= flat.shape[-1]
        }

    def subtract(self, new: Weights, old: Weights, out: Tensor) -> None:
        """Write the flat update `new - old` into `out`."""
        for entry, view in zip(self.entries, self.split(out).values(), strict=True):
            dtype = self._exact(entry)
            torch.sub(new[entry.name].to(dtype), old[entry.name].to(dtype), out=view)

    def add(self, weights: Weights, step: Tensor, *, in_place: bool = False) -> Weights:
        """New weights, moved by the flat `step`, in their own dtypes; if `in_place`, over it."""
        moved = {}
        for entry, view in zip(self.entries, self.split(step).values(), strict=True):
            dtype = self._exact(entry)
            change = view.round().to(dtype) if entry.kind is Kind.INTEGER_BUFFER else view
            old = weights[entry.name].to(dtype)
            moved[entry.name] = (change.add_(old) if in_place else old + change).to(entry.dtype)
        return moved

    def _exact(self, entry: Entry) -> torch.dtype:
        # Only a counter's change passes through floating point, so a large one stays exact.
        return torch.int64 if entry.kind is Kind.INTEGER_BUFFER else self.dtype


def all_finite(tensor: Tensor) -> bool:
    """Whether a tensor is free of NaN and Inf."""
    if tensor.device.type == "cpu" and tensor.dtype is not torch.bfloat16:
        # Quicker than torch, whose threads would also go on spinning beside those that sum next.
        values = tensor.detach().numpy().ravel("K")
        return all(np.isfinite(values[at : at + _RUN]).all() for at in range(0, len(values), _RUN))
    return bool(tensor.isfinite().all())


def _is_mask(tensor: Tensor) -> bool:
    # A tensor that starts with an infinity is a constant, and has no difference.
    return not all_finite(tensor)


def _kind(tensor: Tensor, *, trained: bool) -> Kind:
    if not tensor.is_floating_point():
        return Kind.INTEGER_BUFFER
    return Kind.TRAINED if trained else Kind.FLOAT_BUFFER
