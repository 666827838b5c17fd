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
    """Read all of a file's texts; those that have one reading settle those that have two.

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
    ambiguous = (np.abs(point - comma) > 0) & (bool(need_point) == bool(need_comma))
    if point_is_usual and need_point >= need_comma:
        return Numerals(point, ambiguous & commas)
    # A spreadsheet with decimal commas leaves the points in whatever it took for text.
    usual, other = (comma, point) if need_comma > need_point else (point, comma)
    return Numerals(np.where(np.isnan(usual), other, usual), ambiguous)


def _read(texts: pl.Series, decimal: str, thousands: str) -> NDArray[np.float64]:
    plain = texts.cast(pl.Float64, strict=False).to_numpy()
    # Most texts are words, or numbers that need no second look.
    odd = texts.str.contains(r"\d").to_numpy() & (np.isnan(plain) | (decimal != "."))
    values = plain.copy()
    values[odd] = texts.filter(odd).to_frame().select(_number(decimal, thousands)).to_series()
    return np.where(np.isfinite(values), values, np.nan)


def _number(decimal: str, thousands: str) -> pl.Expr:
    marks = rf"[{thousands}\s'’]"
    grouped = rf"^[+-]?[1-9]\d{{0,2}}({marks}\d{{3}})+([{decimal}]\d*)?$"
    text = pl.first().str.replace_many(list("−－．０１２３４５６７８９"), list("--.0123456789"))
    text = text.str.replace(r"^\((\d.*)\)$|^(\d.*)-$", "-$1$2")  # As accountants write a loss.
    bare = (
        pl.when(text.str.contains(grouped))
        .then(text.str.replace_all(marks, ""))
        .when(~text.str.contains(thousands, literal=True))
        .then(text)
    )
    return bare.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False)
