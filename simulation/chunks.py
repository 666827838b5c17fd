"""Cutting a cohort into the chunks that workers take.

Chunks fix which clients are batched together and the order of sums, and so the last bits of a
result. They follow from the cohort and the machine, never from the number of workers.
"""

import heapq
import math
import os
from collections.abc import Sequence

import torch

_CLUSTER_CORES, _CLUSTER_GPUS = 64, 8
# A chunk costs a call and a transfer of the model, which this many clients hide. More chunks than
# lanes even out the load where the clients' sizes are not known.
_CLIENTS = 128
_MOST_WAVES = 16


def lanes(*, on_gpu: bool, distributed: bool) -> int:
    """How many chunks the hardware can take at once. A cluster's size varies, so it is guessed."""
    if distributed:
        return _CLUSTER_GPUS if on_gpu else _CLUSTER_CORES
    return (torch.cuda.device_count() if on_gpu else os.cpu_count()) or 1


def cut(
    cohort: Sequence[int], lanes: int, width: int, costs: Sequence[int] | None = None
) -> list[list[int]]:
    """Chunks of about equal cost, for a trainer that batches `width` clients."""
    waves = min(_MOST_WAVES, math.ceil(len(cohort) / (lanes * max(width, _CLIENTS))))
    # Below a fifth of its width, a trainer gains more from batching than from another lane.
    count = min(lanes * waves, math.ceil(len(cohort) / math.ceil(width / 5)))
    chunks: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for client in sorted(cohort, key=lambda client: -costs[client]) if costs else cohort:
        load, number = loads[0]
        chunks[number].append(client)
        heapq.heapreplace(loads, (load + (costs[client] if costs else 1), number))
    return chunks
