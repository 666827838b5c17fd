"""From a table to tensors, by a schema."""

import functools
import logging
import math
from collections.abc import Sequence

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from fl_app.tables.numerals import read_numerals
from fl_app.tables.schema import Column, Schema
from fl_app.tables.table import MISSING, Table, TableError, folded

MAX_INPUTS = 2 * 10**9
"""The most inputs, over all rows, that are held in memory."""

# One mistyped value, many deviations out, would otherwise throw SGD off for good.
_FARTHEST = 10.0
_ABSENT, _UNKNOWN = -1, -2

log = logging.getLogger(__name__)


def category_key(text: str, number: float) -> str | float:
    """What two spellings of one category share."""
    exact = abs(number) < 2**53  # Longer codes differ in digits that a float does not hold.
    return float(number) if exact else folded(text).removesuffix(".")


def plain_spelling(text: str, number: float) -> str:
    """A category as a schema lists it: `1` for `1.0`, but `007` as it is."""
    return text if math.isnan(number) or text.isdigit() else f"{number:.15g}"


def encode(
    tables: Sequence[Table], schema: Schema, *, quiet: bool = False
) -> tuple[TensorDataset, NDArray[np.bool_]]:
    """The tables' labelled rows as `(inputs, targets)`, and which of all their rows those are.

    Unless `quiet`, a warning counts the others.
    """
    inputs = encode_inputs(tables, schema)
    targets = np.concatenate([_targets(table, schema, quiet) for table in tables])
    labelled = ~np.isnan(targets)
    if not labelled.all():
        inputs, targets = inputs[labelled], targets[labelled]
    dtype = torch.int64 if schema.target.categories else torch.float32
    return TensorDataset(torch.from_numpy(inputs), torch.from_numpy(targets).to(dtype)), labelled


def encode_inputs(tables: Sequence[Table], schema: Schema) -> NDArray[np.float32]:
    """The model's inputs for the rows of one table after another, shape (rows, `schema.width`)."""
    ends = np.cumsum([len(table) for table in tables])
    if ends[-1] * schema.width > MAX_INPUTS:
        raise TableError(
            f"{tables[0].path}: its rows, at {schema.width:,} inputs each, pass the limit of "
            f"{MAX_INPUTS:,} inputs; use fewer rows, columns or categories"
        )
    inputs = np.zeros((ends[-1], schema.width), np.float32)
    start = 0
    for name, column in schema.features.items():
        blocks = np.split(inputs[:, start : start + column.width], ends[:-1])
        for table, block in zip(tables, blocks, strict=True):
            if column.categories:
                indices = _indices(table, name, column)
                present = np.flatnonzero(indices != _ABSENT)
                block[present, indices[present]] = 1
            else:
                scaled = (table.numbers(name) - column.mean) / column.scale
                block[:, 0] = np.nan_to_num(scaled).clip(-_FARTHEST, _FARTHEST)
                block[:, 1] = np.isnan(scaled)
        start += column.width
    return inputs


def _targets(table: Table, schema: Schema, quiet: bool) -> NDArray[np.float64]:
    """Class numbers or scaled values, with NaN where a row has no label."""
    name, column = schema.label, schema.target
    if column.categories:
        indices = _indices(table, name, column)
        targets = np.where(indices == _ABSENT, np.nan, indices)
    else:
        targets = (table.numbers(name) - column.mean) / column.scale
        table.refuse(name, np.abs(targets) > 1e12, "far too large for the schema's scale")
    unlabelled = np.isnan(targets)
    if unlabelled.all():
        table.refuse(name, unlabelled, "no row of this file has a label")
    elif unlabelled.any() and not quiet:
        log.warning(
            "%s: leaving out %d rows that have no %s, the first at %s %d",
            *(table.path, unlabelled.sum(), name, table.place_name, table.places[unlabelled][0]),
        )
    return targets


@functools.lru_cache(maxsize=1)  # One column is looked up for table after table.
def _known(column: Column) -> dict[str | float, int]:
    """Each category's index by its own spelling and, failing that, by its key."""
    numbers = read_numerals(pl.Series(column.categories), point_is_usual=True).values
    keys = map(category_key, column.categories, numbers)
    known = {key: index for index, key in enumerate(keys)}
    return known | {text: index for index, text in enumerate(column.categories)}


def _indices(table: Table, name: str, column: Column) -> NDArray[np.int64]:
    """Each row's place among a column's categories."""
    known = _known(column)
    unlisted = len(column.categories) if column.other else _UNKNOWN

    def index(text: str, number: float) -> int:
        fallback = _ABSENT if text.lower() in MISSING else unlisted
        return known.get(text, known.get(category_key(text, number), fallback))

    texts, numbers, rows = table.distinct(name)
    indices = np.fromiter(map(index, texts, numbers), np.int64, len(texts))[rows]
    cause = "not one of the schema's categories; correct it, or add it to the schema"
    table.refuse(name, indices == _UNKNOWN, cause)
    return indices
