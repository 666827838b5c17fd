"""A comparison's results as tables: the same ones in the terminal, the report and the CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.filesize import decimal

from fl_app.report.comparison import CellResult, Results, Spread
from fl_app.report.page import Shade, Shaded, Table
from fl_app.report.wording import MISSING, bound, counted
from fl_app.spreadsheet import inert
from strategies.reasons import printable

CSV = "results.csv"

_BANDS: list[tuple[float, Shade]] = [(0.02, "best"), (0.05, "near"), (0.15, "behind")]
KEY = [
    Shaded("within 2 points of the best cell", "best"),
    Shaded("within 5", "near"),
    Shaded("within 15", "behind"),
    Shaded("further behind", "far"),
]
_NAMED_CELLS = 4


@dataclass(frozen=True)
class Grid:
    """The cells in rows and columns. Attacks go across, or else the last of several axes."""

    down: str
    across: str | None
    columns: list[str]
    rows: dict[str, list[CellResult]]


def arrange(results: Results) -> Grid:
    """Lay the cells out."""
    axes = results.plan.axes
    if len(axes) == 1:
        return Grid(axes[0].name, None, [results.score], {c.labels[0]: [c] for c in results.cells})
    attacks = (i for i, axis in enumerate(axes) if "attack.name" in axis.variants[-1].settings)
    across = next(attacks, len(axes) - 1)
    down = [index for index in range(len(axes)) if index != across]
    rows = defaultdict(list)
    for cell in results.cells:
        rows[" × ".join(cell.labels[index] for index in down)].append(cell)
    columns = [variant.label for variant in axes[across].variants]
    return Grid(" × ".join(axes[index].name for index in down), axes[across].name, columns, rows)


def caption(results: Results) -> str:
    """What the numbers of `overview` are."""
    grid, seeds = arrange(results), results.plan.seeds
    what = "Final accuracy in %" if results.score == "accuracy" else "Final loss"
    by = f" by {grid.down} (down) and {grid.across} (across)" if grid.across else ""
    over = f"mean ± standard deviation over {seeds} seeds" if seeds > 1 else "one seed"
    return f"{what}{by}: {over}."


def overview(results: Results) -> Table:
    """The grid of scores."""
    grid, score = arrange(results), results.score
    best = max((s.mean for cell in results.cells if (s := cell.spread("accuracy"))), default=0)

    def entry(cell: CellResult) -> Shaded:
        spread = cell.spread(score)
        if spread is None:
            return Shaded(MISSING if cell.runs else cell.status, "absent")
        text = shown(spread, score) + ("*" if cell.remarks else "")
        if cell.epsilon is not None:
            text += f" ({_epsilon(cell, 'ε ')})"
        bands = (shade for gap, shade in _BANDS if best - spread.mean <= gap)
        return Shaded(text, next(bands, "far") if score == "accuracy" else None)

    rows: list[list[str | Shaded]] = [[name, *map(entry, row)] for name, row in grid.rows.items()]
    return Table([grid.down, *grid.columns], rows, range(1, len(grid.columns) + 1))


def details(results: Results) -> Table:
    """A row for each cell, with every column that some cell has."""
    columns = {
        "Accuracy %": [shown(c.spread("accuracy"), "accuracy") for c in results.cells],
        "Loss": [shown(c.spread("loss"), "loss") for c in results.cells],
        **{m: [shown(c.spread(m), m) for c in results.cells] for m in _metrics(results)},
        "ε": [_epsilon(cell) for cell in results.cells],
        "Traffic": [_traffic(cell) for cell in results.cells],
        "Seconds": [shown(c.spread("seconds"), "seconds") for c in results.cells],
    }
    columns = {name: texts for name, texts in columns.items() if set(texts) != {MISSING}}
    names = [axis.name for axis in results.plan.axes]
    rows = [
        [*cell.labels, *(texts[index] for texts in columns.values()), cell.status]
        for index, cell in enumerate(results.cells)
    ]
    return Table([*names, *columns, "Status"], rows, range(len(names), len(names) + len(columns)))


def notes(results: Results) -> list[str]:
    """What must stand above the results: the runs' own notes, and what they spend together."""
    return [*_grouped(results, [cell.notes for cell in results.cells]), *results.privacy_notes]


def remarks(results: Results) -> list[str]:
    """Why cells are refused, failed or starred."""
    marked = [
        [f"{'*' if cell.runs else cell.status.capitalize() + ':'} {text}" for text in cell.remarks]
        for cell in results.cells
    ]
    return list(_grouped(results, marked))


def shown(spread: Spread | None, field: str) -> str:
    """`mean ± deviation`, an accuracy in points."""
    if spread is None:
        return MISSING
    scale, first, second = (100, ".1f", ".1f") if field == "accuracy" else (1, ".4g", ".2g")
    deviation = "" if spread.deviation is None else f" ± {spread.deviation * scale:{second}}"
    return f"{spread.mean * scale:{first}}{deviation}"


def to_csv(results: Results) -> str:
    """A line for each cell, with unrounded numbers."""
    fields = ["accuracy", "loss", *_metrics(results), "seconds", "bytes_down", "bytes_up"]
    header = [axis.name for axis in results.plan.axes] + ["status", "seeds"]
    header += [f"{field}_{part}" for field in fields for part in ("mean", "std")]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_inert, [*header, "epsilon", "remarks", "notes"]))
    for cell in results.cells:
        spreads = [cell.spread(field) for field in fields]
        figures = [x for s in spreads for x in ((s.mean, s.deviation) if s else (None, None))]
        said = [*cell.notes, *(results.privacy_notes if cell.epsilon is not None else ())]
        texts = map(_inert, ["; ".join(cell.remarks), " ".join(said)])
        labels = map(_inert, cell.labels)
        writer.writerow([*labels, cell.status, len(cell.runs), *figures, cell.epsilon, *texts])
    return text.getvalue()


def _inert(text: str) -> str:
    return inert(printable(text, None))


def _metrics(results: Results) -> list[str]:
    summaries = (summary for cell in results.cells for summary in cell.summaries)
    return list(dict.fromkeys(name for summary in summaries for name in summary.metrics))


def _epsilon(cell: CellResult, prefix: str = "") -> str:
    if any(summary.privacy and summary.privacy.not_private for summary in cell.summaries):
        return "NOT PRIVATE"
    return prefix + bound(cell.epsilon)


def _traffic(cell: CellResult) -> str:
    down, up = cell.spread("bytes_down"), cell.spread("bytes_up")
    return decimal(round(down.mean + up.mean)) if down and up else MISSING


def _grouped(results: Results, texts: Sequence[Sequence[str]]) -> Iterator[str]:
    """Each text once, followed by the cells that it is about, unless that is all of them."""
    cells = defaultdict(list)
    for cell, own in zip(results.cells, texts, strict=True):
        for text in own:
            cells[text].append(" × ".join(cell.labels))
    private = [" × ".join(cell.labels) for cell in results.cells if cell.epsilon is not None]
    for text, names in cells.items():
        rest = len(names) - _NAMED_CELLS
        more = f" and {counted(rest, 'more cell')}" if rest > 0 else ""
        which = "; ".join(names[:_NAMED_CELLS]) + more
        which = "every cell with a privacy mode" if names == private else which
        yield text if len(names) == len(results.cells) else f"{text} [{which}]"
