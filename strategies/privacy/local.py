"""Client-level privacy that trusts nobody: clipping and noise before an update leaves."""

from collections.abc import Sequence

import torch

from strategies.matrix import Dense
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
    values = updates.values  # Made once: the matrix may compute it on demand.
    factors = clip_factors(Dense(values).norms(), clip).tolist()
    released = torch.empty(values.shape, dtype=values.dtype, device=values.device)
    for sender, row, factor, multiplier, sent in zip(
        updates.senders, values, factors, multipliers, released, strict=True
    ):
        if factor:
            torch.mul(row, factor, out=sent)
        else:
            sent.zero_()
        noise.add(sent, multiplier * clip, "local", round_number, sender.name)
    return Updates.of([Sender(sender.name, 1) for sender in updates.senders], released)
