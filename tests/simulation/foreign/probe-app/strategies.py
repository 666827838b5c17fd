"""The app's own module, which both sides must get in place of our package."""

import numpy as np


def local_step(weights, partition):
    return weights + np.float32(partition + 1)
