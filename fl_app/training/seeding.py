"""The global generators, which users' layers and data sets draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seed Python's, NumPy's and torch's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # `torch.manual_seed` formats a stack trace for each kind of accelerator that is not in use.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@contextmanager
def globals_kept() -> Iterator[None]:
    """Leave the CPU's generators as they were before the block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
