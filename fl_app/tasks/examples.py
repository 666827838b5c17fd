"""Reading batches from torch data sets, without a copy an example where they are tensors."""

from collections.abc import Sized
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from fl_app.errors import UserError

Rows = NDArray[np.int64]


def size_of(data: Dataset[Any] | None) -> int:
    """The number of examples."""
    return 0 if data is None else len(cast(Sized, data))


def subset(data: Dataset[Any], rows: Rows) -> Dataset[Any]:
    """Some rows of a data set, sharing its memory."""
    return Subset(data, cast(Any, rows))


def resolve(data: Dataset[Any], rows: Rows) -> tuple[Dataset[Any], Rows]:
    """The data set beneath any subsets, and where `rows` lie in it."""
    while type(part := data) is Subset:
        data, rows = part.dataset, np.asarray(part.indices, dtype=np.int64)[rows]
    return data, rows


def take(data: Dataset[Any], rows: Rows) -> tuple[Any, Tensor]:
    """The given examples as one batch, `(inputs, targets)`."""
    data, rows = resolve(data, rows)
    if type(data) is TensorDataset:
        index = torch.tensor(rows, device=data.tensors[0].device)
        batch = [tensor.index_select(0, index) for tensor in data.tensors]
    else:
        batch = default_collate([data[row] for row in rows.tolist()])
    if not isinstance(batch, list | tuple) or len(batch) != 2:
        raise UserError("each item of a data set must be a pair, (input, target)")
    return batch[0], batch[1]


def to_model(batch: tuple[Any, Tensor], parameter: Tensor) -> tuple[Any, Tensor]:
    """A batch on a parameter's device, with its floating-point numbers in that precision."""

    def move(tensor: Tensor) -> Tensor:
        dtype = parameter.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(parameter.device, dtype)

    inputs, target = batch
    moved = move(inputs) if isinstance(inputs, Tensor) else tree_map_only(Tensor, move, inputs)
    return moved, move(target)
