"""Numbers as people write them: `1234.5`, `1,234.5`, `1.234,5`, `1 234,5`."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray


@dataclass(frozen=True)
class Numerals:
    """The numbers in one file's texts."""

    values: NDArray[np.float64]
    """NaN where a text is not a finite number."""
    ambiguous: NDArray[np.bool_]
    """Where a text such as `1,234` has two readings, and the file does not show which is meant."""


def read_numerals(texts: pl.Series, *, point_is_usual: bool) -> Numerals:
    """Read all of a file's texts with the one decimal mark that most of them need.

    Args:
        point_is_usual: whether `1.234` has a decimal point unless other cells say otherwise.
    """
    point = _read(texts, decimal=".", thousands=",")
    commas = texts.str.contains(",", literal=True).to_numpy()
    if point_is_usual and not commas.any():
        return Numerals(point, commas)
    comma = _read(texts, decimal=",", thousands=".")
    need_point = np.sum(np.isfinite(point) & np.isnan(comma))
    need_comma = np.sum(np.isfinite(comma) & np.isnan(point))
    ambiguous = (np.abs(point - comma) > 0) & (need_point == need_comma)
    if point_is_usual:
        ambiguous &= commas
    return Numerals(comma if need_comma > need_point else point, ambiguous)


def _read(texts: pl.Series, decimal: str, thousands: str) -> NDArray[np.float64]:
    marks = rf"[{thousands}\s'’]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal}]\d*)?$"
    text = pl.first().str.replace("−", "-", literal=True)
    bare = (
        pl.when(text.str.contains(grouped))
        .then(text.str.replace_all(marks, ""))
        .when(~text.str.contains(thousands, literal=True))
        .then(text)
    )
    number = bare.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False)
    values = texts.to_frame().select(number).to_series().to_numpy()
    return np.where(np.isfinite(values), values, np.nan)
