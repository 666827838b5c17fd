"""What a report is made of. Every string here is plain text, but for `Chart.svg`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Shade = Literal["best", "near", "behind", "far", "absent"]


@dataclass(frozen=True)
class Shaded:
    """A table entry with a background."""

    text: str
    shade: Shade | None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    """Rows under a header. The columns in `numbers` are aligned as figures."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | Shaded]]
    numbers: range = range(0)


@dataclass(frozen=True)
class Chart:
    """A picture, and its legend as pairs of a name and a colour."""

    svg: str
    legend: Sequence[tuple[str, str]] = ()


@dataclass(frozen=True)
class Section:
    """A card of the page: a title, a sentence or two, then a chart, a table or both."""

    title: str
    text: str = ""
    chart: Chart | None = None
    table: Table | None = None
    key: Sequence[Shaded] = ()
    """What the table's shades mean."""
    footnotes: Sequence[str] = ()
    wide: bool = False
    folded: bool = False


@dataclass(frozen=True)
class Page:
    """A whole report."""

    title: str
    lead: str
    notes: Sequence[str]
    figures: Sequence[tuple[str, str]]
    """Headline numbers, each after its name."""
    sections: Sequence[Section]
