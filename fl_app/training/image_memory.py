"""Keeping a model's images in the memory order that its next layers are quickest with.

On a CPU, pooling is up to ten times as quick with the channels last, if there are enough of them to
fill a vector register. Where there are too few, the examples stand side by side and count as more.
"""

import itertools

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

NARROW = 16
"""Fewer channels than this leave a part of a vector register idle."""
_SIDE_BY_SIDE = (2, 3, 0, 1)


class ImageMemory:
    """Hooks that change strides, and no value."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules()) if next(model.parameters()).is_cpu else []
        self._pools = [m for m in modules if type(m) is nn.MaxPool2d and not m.return_indices]
        # Only pooling repays the change. A wrong guess at the layers' order costs time alone.
        layers = [m for m in modules if m in self._pools or list(m.parameters(recurse=False))]
        self._convolutions = [
            layer
            for layer, following in itertools.pairwise(layers)
            if type(layer) is nn.Conv2d and following in self._pools
        ]
        self._channels, self._any_strides = 0, False

    def attach(self, *, any_strides: bool) -> list[RemovableHandle]:
        """Add the hooks, which the caller removes.

        With `any_strides`, the model's own code gets such images too, on which `view` can fail.
        """
        self._any_strides = any_strides
        convolutions = self._convolutions if any_strides else []
        return [
            *(layer.register_forward_hook(_after_convolution) for layer in convolutions),
            *(pool.register_forward_pre_hook(self._before_pool) for pool in self._pools),
            *(pool.register_forward_hook(self._after_pool, prepend=True) for pool in self._pools),
        ]

    def _before_pool(self, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        (images,) = inputs
        self._channels = images.shape[1]
        if self._channels < NARROW:
            return as_one_image(images, channels_last=True)
        return _channels_last(images)

    def _after_pool(self, _: nn.Module, __: object, images: Tensor) -> Tensor:
        if images.requires_grad:  # The backward pass picks its kernel by the gradient's order.
            images.register_hook(_channels_last)
        if self._channels < NARROW:
            return images.reshape(-1, self._channels, *images.shape[2:]).contiguous()
        return images if self._any_strides else images.contiguous()


def as_one_image(images: Tensor, *, channels_last: bool) -> Tensor:
    """From `[examples, channels, ...]` to `[1, examples × channels, ...]`."""
    if channels_last:
        return images.permute(_SIDE_BY_SIDE).contiguous().flatten(2)[None].permute(0, 3, 1, 2)
    return images.contiguous().flatten(0, 1)[None]


def _after_convolution(_: nn.Module, __: object, images: Tensor) -> Tensor:
    if images.shape[1] >= NARROW:
        return _channels_last(images)
    dtype, device = images.dtype, images.device
    room = torch.empty_permuted(images.shape, _SIDE_BY_SIDE, dtype=dtype, device=device)
    return room.copy_(images)


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)
