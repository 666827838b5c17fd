"""Which rows belong to which client, and which of them are held out."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fl_app.config import RunConfig
from fl_app.errors import ConfigError
from fl_app.tables.encoding import category_key, plain_spelling
from fl_app.tables.table import MISSING, Table, TableError
from fl_app.tasks.examples import Rows, subset
from fl_app.tasks.partition import partition
from fl_app.tasks.task import ClientData, NumberedClients
from strategies import randomness
from strategies.updates import name_order

_NO_SITE = set(MISSING) - {"na"}  # That one is North America, or Namibia.
_BANDS = 10
"""A numeric label is cut into so many equally full bands, for a partition to skew."""


@dataclass(frozen=True)
class Sites:
    """All clients' examples, in one pair of tensors."""

    names: Sequence[str]
    examples: TensorDataset
    rows: Callable[[int], Rows]
    held: NDArray[np.bool_]

    def data(self, index: int) -> ClientData:
        """One client's examples."""
        rows = self.rows(index)
        held = self.held[rows]
        return ClientData(subset(self.examples, rows[~held]), subset(self.examples, rows[held]))


def named_sites(
    examples: TensorDataset, names: Sequence[str], owners: Rows, config: RunConfig
) -> Sites:
    """Sites that exist: example `i` belongs to `names[owners[i]]`."""
    ends = np.bincount(owners, minlength=len(names)).cumsum()
    rows = dict(zip(names, np.split(owners.argsort(kind="stable"), ends[:-1]), strict=True))
    held = np.zeros(len(owners), np.bool_)
    for name, own in rows.items():
        held[own] = _held_out(len(own), name, config)
    ordered = sorted(names, key=name_order)
    return Sites(ordered, examples, [rows[name] for name in ordered].__getitem__, held)


def partitioned_sites(examples: TensorDataset, count: int, config: RunConfig) -> Sites:
    """Sites that `task.partition` makes up. A row that several draw is held out by all or none."""
    labels = examples.tensors[1].numpy()
    if not len(labels):
        raise ConfigError(f"task.data = {config.task.data}: it has no rows to split among clients")
    if labels.dtype.kind == "f":
        labels = labels.argsort(kind="stable").argsort() * _BANDS // len(labels)
    rows = partition(labels, count, config.task, config.seed).rows
    return Sites(NumberedClients(count), examples, rows, _held_out(len(labels), "", config))


def owners_by_file(tables: Sequence[Table]) -> tuple[list[str], Rows]:
    """The files' names, and each row's place among them."""
    names = [table.path.stem for table in tables]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise TableError(f"{tables[0].path.parent}: {count} files are named {name}; keep one")
    return names, np.repeat(np.arange(len(tables)), list(map(len, tables)))


def owners_by_column(tables: Sequence[Table], column: str) -> tuple[list[str], Rows]:
    """The sites that a column names, and each row's place among them."""
    sites: dict[str | float, tuple[int, str]] = {}
    owners = []
    for table in tables:
        texts, numbers, rows = table.distinct(column)
        unnamed = np.array([text.lower() in _NO_SITE for text in texts], np.bool_)
        table.refuse(column, unnamed[rows], "every row needs its site")
        places = [
            sites.setdefault(category_key(*cell), (len(sites), plain_spelling(*cell)))[0]
            for cell in zip(texts, numbers.tolist(), strict=True)
        ]
        owners.append(np.array(places, np.int64)[rows])
    if not sites:
        raise TableError(f"{tables[0].path}: it has no rows, and so no sites")
    return [name for _, name in sites.values()], np.concatenate(owners)


def _held_out(size: int, site: str, config: RunConfig) -> NDArray[np.bool_]:
    count = min(round(size * config.task.holdout), size - 1)
    return randomness.permutation(size, "holdout", config.seed, site) < count
