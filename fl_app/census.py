"""A look at simulated clients' data, for the report and for planning. Never under privacy."""

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import Dataset, TensorDataset

from fl_app.records import Census, ClientHolding
from fl_app.tasks.examples import resolve, size_of, take
from fl_app.tasks.task import Client, Task, data_of

_MOST_CLIENTS = 50


def take_census(task: Task) -> Census:
    """The sizes and label mixes of an even sample of a loaded task's clients."""
    names, classes = task.clients(), list(task.classes or ())
    holdings, example_bytes = [], task.example_bytes
    for index in np.linspace(0, len(names) - 1, min(len(names), _MOST_CLIENTS), dtype=int).tolist():
        try:
            data = data_of(task, Client(names[index], index, len(names))).train
            if (size := size_of(data)) and example_bytes is None:
                leaves = tree_leaves(take(data, np.arange(1)))
                example_bytes = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
            labels = _label_counts(data, len(classes))
        except Exception:  # A round reports this client's failure, with its cause.
            continue
        holdings.append(ClientHolding(client=names[index], examples=size, labels=labels))
    examples = sum(holding.examples for holding in holdings) * len(names) / (len(holdings) or 1)
    total = None if example_bytes is None else round(examples * example_bytes)
    return Census(classes=classes, holdings=holdings, data_bytes=total)


def _label_counts(data: Dataset[object], classes: int) -> list[int]:
    """Where the labels can be had without reading every example."""
    source, rows = resolve(data, np.arange(size_of(data)))
    targets = (
        source.tensors[-1] if type(source) is TensorDataset else getattr(source, "targets", ())
    )
    labels = torch.as_tensor(targets)
    if not classes or labels.shape != (size_of(source),) or labels.is_floating_point():
        return []
    return labels[rows.tolist()].bincount(minlength=classes).tolist()
