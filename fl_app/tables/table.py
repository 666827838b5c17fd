"""A table as it was read: its cells, the numbers that they spell, and where each came from."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from fl_app.errors import UserError
from fl_app.tables.numerals import Numerals

MISSING = ("", "?", "na", "n/a", "#n/a", "nan", "<na>", "null")
"""What stands for a missing value, in any letter case."""
MISSING_NUMBER = (*MISSING, "none", "-", "–", "—", ".")
"""The others are real answers in a column of categories."""


class TableError(UserError):
    """A table that cannot be used as it is."""

    def __init__(self, message: str, found: object = None) -> None:
        super().__init__(message if found is None else f"{message} (found {found!r:.200})")
        self.public = message
        """What may leave a device: the place and the cause, but nothing that the file holds."""


def folded(text: str) -> str:
    """A name without the differences of case, spacing and Unicode form that people do not see."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


@dataclass(frozen=True)
class Table:
    """One file's rows. A cell is an index into `texts`, so equal cells are mostly parsed once."""

    path: Path
    header: tuple[str, ...]
    cells: NDArray[np.uint32]
    """Shape (rows, columns), with each column contiguous, as it is read."""
    texts: pl.Series
    numerals: Numerals
    """What each of `texts` is as a number."""
    places: NDArray[np.int64]
    """The line on which each row starts, or its number in a file without lines."""
    place_name: str = "line"

    def __len__(self) -> int:
        return len(self.cells)

    def column(self, name: str) -> NDArray[np.uint32]:
        """The cells under a name, whatever its letter case."""
        found = self._positions.get(folded(name), [])
        if not found:
            raise TableError(f"{self.path}: the header has no column {name!r}", list(self.header))
        if len(found) > 1:
            raise TableError(f"{self.path}: two columns are named {name!r}; rename one")
        return self.cells[:, found[0]]

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A column as numbers, with NaN for a missing value."""
        cells = self.column(name).astype(np.intp)  # Or each lookup converts them again.
        values = self.numerals.values[cells]
        self.refuse(
            name,
            self.numerals.ambiguous[cells],
            "its mark could be a decimal or a thousands separator; save the file with commas "
            "between columns, decimal points and no thousands separators",
        )
        self.refuse(
            name,
            np.isnan(values) & ~self.missing_number[cells],
            "not a number; correct it, or leave the cell empty",
        )
        return values

    def distinct(self, name: str) -> tuple[list[str], NDArray[np.float64], NDArray[np.int64]]:
        """A column's spellings, the number that each is (or NaN), and each row's among them."""
        indices, rows = np.unique(self.column(name), return_inverse=True)
        return self.texts.gather(indices).to_list(), self.numerals.values[indices], rows

    def refuse(self, name: str, wrong: NDArray[np.bool_], cause: str) -> None:
        """Raise about the first of a column's cells that is `wrong`, if any is."""
        if wrong.any():
            row = int(wrong.argmax())
            raise TableError(
                f"{self.path}, {self.place_name} {self.places[row]}, column {name!r}: {cause}",
                self.texts[int(self.column(name)[row])],
            )

    @cached_property
    def missing_number(self) -> NDArray[np.bool_]:
        """Which of `texts` stand for a missing number."""
        return self.texts.str.to_lowercase().is_in(MISSING_NUMBER).to_numpy()

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.header):
            positions.setdefault(folded(name), []).append(position)
        return positions
