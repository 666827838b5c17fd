"""Drafting a schema from sample rows."""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fl_app.tables.encoding import category_key, plain_spelling
from fl_app.tables.schema import Column, Schema
from fl_app.tables.table import MISSING, Table, TableError, folded

MAX_CATEGORIES = 100
MAX_CLASSES = 1000
FEW = 20
"""Up to this many different values may be codes; more are measurements, or free text."""

_COUNTED = "account|case|client|customer|passenger|patient|person|record|row|sample|subject|user"
_IDENTIFIER = re.compile(
    r"[a-z](Id|ID)$"
    r"|(?i:(^|[\W_])(id|uuid|mrn)$|^id[\W_])"
    rf"|(?i:(^|[\W_])({_COUNTED})[\W_]?(id|no\.?|nr\.?|num|number|#)$)"
    r"|(?i:^(index|unnamed: 0(\.\d+)?|__index_level_\d+__)$)"  # What pandas calls its row labels.
)
_DATE = r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|\p{L}{3,})[-/. ]\d{2,4})\b|^\d{4}-.*T\d"
_DATE_NAME = re.compile(r"(?i)(^|[\W_])date$|^date([\W_]of[\W_])")
_DATES = "it holds dates; to use it, turn it into a number such as an age"
_QUANTITY = r"^[-+(]?\p{Sc}?\s?\d[\d.,\s]*[\p{L}\p{Sc}%°/²³)-]*$"

log = logging.getLogger(__name__)


def draft_schema(tables: Sequence[Table], label: str, site: str | None = None) -> Schema:
    """A schema that fits the tables. The order of their columns plays no part."""
    source = tables[0].path if len(tables) == 1 else tables[0].path.parent
    if not any(map(len, tables)):
        raise TableError(f"{source}: there is no row to draft a schema from")
    if site:
        tables[0].column(site)  # Raises, or a misspelt name would leave the real one an input.
    names = {folded(name): name for table in reversed(tables) for name in table.header if name}
    holders = Counter(key for table in tables for key in set(map(folded, table.header)))
    label = names.get(folded(label), label)
    columns, left_out = {label: _label(tables, label)}, {}
    for key, name in sorted(names.items()):
        if key in (folded(label), folded(site or "")):
            continue
        common = 2 * holders[key] > len(tables)
        drafted = _feature(tables, name) if common else "not every file has it"
        if isinstance(drafted, Column):
            columns[name] = drafted
        else:
            left_out[name] = drafted
            log.warning("Leaving out column %r: %s", name, drafted)
    if len(columns) == 1:
        raise TableError(f"{source}: there is no column to predict {label!r} from")
    notes = {"left-out": left_out} if left_out else {}
    return Schema.model_validate({"format": 1, "label": label, "columns": columns} | notes)


def _label(tables: Sequence[Table], name: str) -> Column:
    if _holds_numbers(tables, name):
        values = _numbers(tables, name)
        distinct = np.unique(values)
        if len(distinct) > min(FEW, max(2, len(values) // 2)) or (distinct % 1).any():
            return _scaling(values)
    counts = _categories(tables, name)
    if not 2 <= len(counts) <= MAX_CLASSES:
        raise TableError(
            f"{tables[0].path}, column {name!r}: a label needs numbers, or from 2 to "
            f"{MAX_CLASSES:,} classes, and this has {len(counts):,}"
        )
    if _are_quantities(counts):
        tables[0].numbers(name)  # Raises, at the first unit.
    return Column(categories=_in_order(counts))


def _feature(tables: Sequence[Table], name: str) -> Column | str:
    """How to encode a column, or why not to."""
    if _IDENTIFIER.search(name):
        return "its name says that it is an identifier"
    if _holds_numbers(tables, name):
        if _DATE_NAME.search(name):
            return _DATES
        steps = np.concatenate([np.diff(table.numbers(name)) for table in tables])
        if len(steps) > FEW and (steps >= 1).all() and np.median(steps) == 1:
            return "it numbers the rows"
        return _scaling(_numbers(tables, name))
    counts = _categories(tables, name)
    if not counts:
        return "it has no values"
    if max(counts.values()) == sum(map(len, tables)):
        return "every row has the same value"
    if _mostly(counts, _DATE):
        return _DATES
    if _are_quantities(counts):
        return "its numbers have units; to use it, save bare numbers"
    if len(counts) > min(counts.total() - 1, max(FEW, counts.total() // 2)) > 3:
        return "most of its values differ, as in names or free text"
    if len(counts) <= MAX_CATEGORIES:
        return Column(categories=_in_order(counts))
    commonest = sorted(counts, key=lambda text: (-counts[text], text))[:MAX_CATEGORIES]
    return Column(categories=_in_order(Counter(commonest)), other=True)


def _holds_numbers(tables: Sequence[Table], name: str) -> bool:
    """Whether a column is meant as numbers, so that any word in it is a mistake to report.

    A few codes beside a word that recurs (`0`, `1`, `2`, `3+`) are categories.
    """
    values = np.concatenate([table.numerals.values[table.column(name)] for table in tables])
    missing = sum(table.missing_number[table.column(name)].sum() for table in tables)
    numbers = values[~np.isnan(values)]
    words = len(values) - missing - len(numbers)
    return bool(len(numbers) > words and (words <= 1 or len(np.unique(numbers)) > FEW // 2))


def _numbers(tables: Sequence[Table], name: str) -> NDArray[np.float64]:
    parts = []
    for table in tables:
        parts.append(table.numbers(name))
        table.refuse(name, np.abs(parts[-1]) > 1e100, "too large to scale")
    values: NDArray[np.float64] = np.concatenate(parts)
    return values[~np.isnan(values)]


def _scaling(values: NDArray[np.float64]) -> Column:
    if values.min() == values.max():
        return Column(mean=float(values[0]), scale=abs(float(values[0])) or 1.0)
    deviation = max(float(values.std()), 1e-100)
    places = 2 - math.floor(math.log10(deviation))
    return Column(mean=round(float(values.mean()), places), scale=round(deviation, places))


def _categories(tables: Sequence[Table], name: str) -> Counter[str]:
    """How often each category occurs, under the first of its spellings."""
    counts: Counter[str] = Counter()
    spellings: dict[str | float, str] = {}
    for table in tables:
        texts, numbers, rows = table.distinct(name)
        for text, number, count in zip(texts, numbers.tolist(), np.bincount(rows), strict=True):
            if text.lower() not in MISSING:
                plain = plain_spelling(text, number)
                counts[spellings.setdefault(category_key(text, number), plain)] += int(count)
    return counts


def _in_order(counts: Counter[str]) -> tuple[str, ...]:
    """Whole numbers by size, then words by the alphabet."""
    return tuple(sorted(counts, key=lambda t: (len(t) if t.isdigit() else math.inf, folded(t))))


def _are_quantities(counts: Counter[str]) -> bool:
    return len(counts) > FEW and _mostly(counts, _QUANTITY)


def _mostly(counts: Counter[str], pattern: str) -> bool:
    return bool(pl.Series(list(counts)).str.contains(pattern).sum() > 0.9 * len(counts))
