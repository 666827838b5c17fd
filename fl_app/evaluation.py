"""Scoring a model on held-out examples."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from fl_app.tasks.examples import size_of, take, to_model
from fl_app.tasks.task import Task, forward

_BATCH = 250


@dataclass(frozen=True)
class Scores:
    """The loss and the task's metrics, as means over `count` examples."""

    count: int
    means: Mapping[str, float]


def pooled(parts: Iterable[Scores | None]) -> Scores | None:
    """The scores over all the parts' examples, or None if there are none."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for part in filter(None, parts):
        for name, mean in part.means.items():
            sums[name] += mean * part.count
            counts[name] += part.count
    means = {name: sums[name] / count for name, count in counts.items() if count}
    return Scores(max(counts.values()), means) if means else None


@torch.no_grad()
def score(task: Task, model: nn.Module, data: Dataset[Any] | None) -> Scores | None:
    """A model's scores on a data set, or None if there are no examples."""
    if data is None:
        return None
    model.eval()
    like, size, parts = next(model.parameters()), size_of(data), []
    for start in range(0, size, _BATCH):
        rows = np.arange(start, min(start + _BATCH, size))
        inputs, target = to_model(take(data, rows), like)
        output = forward(model, inputs)
        means = {"loss": task.loss(output, target), **task.metrics(output, target)}
        parts.append(Scores(len(rows), {name: float(mean) for name, mean in means.items()}))
    return pooled(parts)
