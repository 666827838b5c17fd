"""Client-level privacy that trusts nobody: clipping and noise before an update leaves."""

from collections.abc import Sequence

import torch

from strategies.privacy.clipping import clip_factors
from strategies.privacy.noise import Noise
from strategies.updates import Sender, Updates


def privatise(
    updates: Updates, clip: float, multipliers: Sequence[float], noise: Noise, round_number: int
) -> Updates:
    """Clip each update and add noise of deviation `multiplier × clip`.

    Any two data sets give clipped updates at most `2 × clip` apart. An update that is not finite
    counts as zero, and every sender reports one example and no loss: all else would tell.
    """
    factors = clip_factors(updates.matrix.norms(), clip).tolist()
    released = []
    for sender, row, factor, multiplier in zip(
        updates.senders, updates.values, factors, multipliers, strict=True
    ):
        clipped = row * factor if factor else torch.zeros_like(row)
        released.append(noise.added(clipped, multiplier * clip, "local", round_number, sender.name))
    return Updates.of([Sender(sender.name, 1) for sender in updates.senders], torch.stack(released))
