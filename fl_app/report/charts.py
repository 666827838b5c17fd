"""Charts as inline SVG. No user's text enters one: names go in the legend, which is HTML."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fl_app.report.page import Chart

Points = Sequence[tuple[int, float | None]]
"""Values by round. None is a round without one."""

_PAIRED = [to_hex(matplotlib.colormaps["tab20"](index)) for index in range(20)]
COLOURS = _PAIRED[::2] + _PAIRED[1::2]
_GREY = "#465060"
_SPANS = 250
_LARGEST = 1e100  # The axis arithmetic overflows on numbers near the largest float.


def lines(
    series: Sequence[tuple[str, Points]],
    *,
    percent: bool = False,
    level: tuple[str, float] | None = None,
) -> Chart | None:
    """Named lines by round, with a dashed `level`, or None if there is no point to draw."""
    drawn = [
        (name, colour, _thinned(known))
        for (name, points), colour in zip(series, cycle(COLOURS))
        if (known := [point for point in points if point[1] is not None])
    ]
    if not drawn:
        return None
    legend = [(name, colour) for name, colour, _ in drawn]
    values = np.concatenate([points[:, 1] for _, _, points in drawn])
    with _canvas("round") as (axes, svg):
        for _, colour, points in drawn:
            axes.plot(*points.T, color=colour, marker="o" if len(points) < 12 else "", markersize=3)
        if level:
            axes.axhline(level[1], color=_GREY, linestyle="--", linewidth=1)
            legend.append((level[0], _GREY))
        if percent:
            axes.set_ylim(min(0, values.min()), max(1, values.max()) * 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            if not level and 0 < values.min() < values.max() / 1000:
                axes.set_yscale("log")
                axes.minorticks_off()
            elif values.min() >= 0:
                axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter("{x:.4g}")
    return Chart(svg.getvalue(), legend)


def histogram(values: Sequence[float], label: str, *, percent: bool) -> Chart:
    """How many clients have each value."""
    with _canvas(label) as (axes, svg):
        array = np.clip(values, -_LARGEST, _LARGEST)
        span = min(0, array.min()), max(1 if percent else 0, array.max())
        counts, edges = np.histogram(array, 20, span)
        axes.stairs(counts, edges, fill=True, color=COLOURS[0])
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(PercentFormatter(1) if percent else "{x:.3g}")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    return Chart(svg.getvalue())


def stacks(counts: np.ndarray, names: Sequence[str]) -> Chart:
    """A column for each row of `[clients, classes]` counts, stacked by class."""
    with _canvas("client") as (axes, svg):
        edges, below = np.arange(len(counts) + 1) + 0.5, np.zeros(len(counts))
        for above, colour in zip(counts.cumsum(1).T, COLOURS, strict=False):
            axes.stairs(above, edges, baseline=below, fill=True, color=colour, linewidth=0)
            below = above
        axes.vlines(edges, 0, below.max(), color="white", linewidth=min(2, 25 / len(counts)))
        axes.set_xlim(edges[0], edges[-1])
        axes.grid(False)
    return Chart(svg.getvalue(), list(zip(names, COLOURS, strict=False)))


@contextmanager
def _canvas(label: str) -> Iterator[tuple[Axes, io.StringIO]]:
    """Axes to draw on, and a buffer that holds their `<svg>` element once the block ends."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()  # A user's own style, which may ask for LaTeX, does not apply.
        matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 10})
        # Fixed margins: fitting them to the labels would draw every chart twice.
        figure = Figure(figsize=(4.2, 2.7))
        axes = figure.add_axes((0.135, 0.17, 0.825, 0.8))
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.grid(axis="y", color="#e6e9ee")
        axes.set_axisbelow(True)
        axes.tick_params(colors=_GREY, left=False, pad=1)
        axes.set_xlabel(label, color=_GREY)
        axes.locator_params(nbins=5)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        whole, element = io.StringIO(), io.StringIO()
        yield axes, element
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(whole, format="svg", metadata=unsigned)
        element.write("<svg" + whole.getvalue().partition("<svg")[2])


def _thinned(points: Points) -> np.ndarray:
    """The ends, and the lowest and highest point of each span, so that no spike is lost."""
    array = np.array(points, dtype=float).clip(-_LARGEST, _LARGEST)
    if len(array) <= 2 * _SPANS:
        return array
    keep = {0, len(array) - 1}
    for span in np.array_split(np.arange(len(array)), _SPANS):
        keep |= {span[array[span, 1].argmin()], span[array[span, 1].argmax()]}
    return array[sorted(keep)]
