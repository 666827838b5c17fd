"""Frozen weights never travel, so both sides must hold the same. This checks that they do."""

import math

import torch
from torch import Tensor, nn

from fl_app.messaging.protocol import Fingerprints
from fl_app.messaging.refusal import Refusal
from strategies.layout import Layout

# A hash would be too strict: x86 and Arm round a seeded initialisation differently.
_TOLERANCE = 1e-5
_BLOCK = 1 << 20


def fingerprints(model: nn.Module, layout: Layout) -> Fingerprints:
    """For each tensor that stays behind: its norm, and its product with a fixed pattern."""
    staying = model.state_dict().keys() - {entry.name for entry in layout.entries}
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: _fingerprint(tensor.detach()) for name, tensor in tensors if name in staying}


def check(ours: Fingerprints, servers: Fingerprints) -> None:
    """Refuse to train on frozen weights that are not the server's."""
    for name in sorted(ours.keys() | servers.keys()):
        mine, theirs = ours.get(name), servers.get(name)
        if not mine or not theirs or math.dist(mine, theirs) > _TOLERANCE * theirs[0]:
            raise Refusal(
                f"this device's frozen weights differ from the server's, first in {name}; give "
                "both the same pretrained files and the same library versions"
            )


def _fingerprint(tensor: Tensor) -> tuple[float, float]:
    squares = product = 0.0
    for index, block in enumerate(tensor.reshape(-1).split(_BLOCK)):
        values = block.cpu().double().nan_to_num(0.0, 1.0, -1.0)
        places = torch.arange(len(values), dtype=torch.float64) + index * _BLOCK
        squares += float(values @ values)
        product += float(values @ places.pow(1.5).cos())
    return math.sqrt(squares), product
