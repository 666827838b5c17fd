"""The built-in models."""

import math

from torch import nn

from fl_app.errors import ConfigError


def build(name: str, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """`logistic`, `mlp` or `cnn`, for examples of the given shape."""
    features = math.prod(shape)
    if name == "logistic":
        return nn.Sequential(nn.Flatten(), nn.Linear(features, outputs))
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), *_dense(features, 200, 200, outputs))
    if len(shape) != 3:
        raise ConfigError("task.model = cnn: it needs images; use logistic or mlp")
    # LeNet as in NIID-Bench. Its 5×5 kernels would use up an 8×8 image, which gets padded 3×3.
    channels, side, _ = shape
    kernel, padding = (5, 0) if side >= 16 else (3, 1)
    layers: list[nn.Module] = []
    for filters in (6, 16):
        layers += [nn.Conv2d(channels, filters, kernel, padding=padding), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
        channels, side = filters, (side + 2 * padding - kernel + 1) // 2
    return nn.Sequential(*layers, nn.Flatten(), *_dense(channels * side**2, 120, 84, outputs))


def _dense(features: int, *widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Linear(features, width), nn.ReLU()]
        features = width
    return layers[:-1]
