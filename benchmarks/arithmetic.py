"""The least time that a workload's multiplications can take on this machine."""

import functools
import os
import timeit

import torch
from torch.utils.flop_counter import FlopCounterMode

from simulation.cohort.products import product

SIDE = 1024


@functools.cache
def core_flops():
    """One core's float32 operations a second, in a product of large matrices."""
    torch.set_num_threads(1)
    matrix = torch.randn(SIDE, SIDE)
    return 2 * SIDE**3 / min(timeit.repeat(lambda: product(matrix, matrix), number=1, repeat=100))


def round_flops(exported):
    """The operations of a round's matrix products and convolutions, forward and back."""
    network, clients, cohort, *_ = torch.load(exported, weights_only=False, mmap=True)
    batch = torch.zeros(2, *clients[0][0].shape[1:])
    # oneDNN's LSTM is one call, which the counter does not know.
    with (
        torch.backends.mkldnn.flags(False, allow_tf32=None),
        FlopCounterMode(display=False) as counter,
    ):
        network(batch).sum().backward()
    examples = cohort * sum(len(target) for _, target in clients) / len(clients)
    return counter.get_total_flops() / len(batch) * examples


def floor(exported):
    """Seconds a round, if every core did nothing but those at its full speed."""
    return round_flops(exported) / (core_flops() * os.cpu_count())
