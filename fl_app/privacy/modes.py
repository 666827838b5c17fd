"""What each privacy mode means, for server and client alike."""

import math
from typing import TYPE_CHECKING

from fl_app.config import RunConfig

if TYPE_CHECKING:
    from strategies.privacy.accountant import Mechanism
    from strategies.privacy.noise import Noise

DEFAULT_CLIP = 1.0
"""Under `local` and `record`, where nobody sees the norms that an adaptive bound would need."""
LOCAL_SENSITIVITY = 2
"""Any two data sets give clipped updates that are up to two clips apart."""


def clip_of(config: RunConfig) -> float:
    """The bound that a client applies."""
    return config.privacy.clip or DEFAULT_CLIP


def noise_of(config: RunConfig) -> "Noise":
    """The source of a run's noise."""
    from strategies.privacy.noise import Noise  # It brings torch, which planning does not need.

    return Noise(config.seed if config.privacy.reproducible_noise else None)


def steps_an_epoch(config: RunConfig, examples: int) -> int:
    """Under `record`, each step samples every example with a chance of one over this."""
    return math.ceil(examples / config.train.batch_size)


def client_mechanism(
    config: RunConfig, multiplier: float, examples: int
) -> tuple["Mechanism", int]:
    """Under `local` or `record`, a client's mechanism and its uses in one round."""
    from strategies.privacy.accountant import Mechanism  # Slow to import, and seldom needed.

    if config.privacy.mode == "local":
        return Mechanism(multiplier / LOCAL_SENSITIVITY), 1
    steps = steps_an_epoch(config, examples)
    return Mechanism(multiplier, 1 / max(steps, 1)), steps * config.train.epochs
