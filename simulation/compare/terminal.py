"""What a comparison shows in the terminal."""

import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shlex import quote

from rich import box
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from fl_app.console import console, say
from fl_app.report import REPORT, comparison_tables
from fl_app.report.comparison import Results
from fl_app.report.comparison_plan import Plan
from fl_app.report.wording import counted
from strategies.reasons import printable

_WIDEST = 1000


@contextmanager
def progress(plan: Plan, folder: Path, pending: int) -> Iterator[Callable[[str, str | None], None]]:
    """A bar of runs; without a terminal, a line for each. It is told each run and its failure."""
    names = {
        run: f"{' × '.join(cell.labels)}, seed {number} of {plan.seeds}"
        for cell in plan.cells
        for number, run in enumerate(cell.runs, 1)
    }
    say(f"{counted(len(plan.cells), 'cell')}, {counted(len(names), 'run')}, in {folder}")
    if pending < len(names):
        say(f"{counted(len(names) - pending, 'run')} kept from before")
    for reason in dict.fromkeys(cell.refused for cell in plan.cells if cell.refused):
        say(f"refused: {reason}")
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    row, done = bar.add_task("runs", total=pending), itertools.count(1)

    def on_run(run: str, failure: str | None) -> None:
        bar.advance(row)
        line = f"run {next(done)}/{pending}: {names[run]}"
        if failure or bar.disable:
            say(f"{line} failed: {failure}" if failure else line)

    single_run = logging.getLogger("simulation.api")  # Its advice is to resume that run alone.
    single_run.disabled = True
    try:
        with bar:
            yield on_run
    except KeyboardInterrupt:
        say(f"Interrupted. Carry on with: flower-simulation compare --resume {quote(str(folder))}")
        raise
    finally:
        single_run.disabled = False


def print_results(results: Results, folder: Path) -> None:
    """The grid, what must be said about it, and where the rest is."""
    overview = comparison_tables.overview(results)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(overview.header):
        table.add_column(printable(name), justify="right" if index else "left", overflow="fold")
    for row in overview.rows:
        table.add_row(*(printable(str(entry)) for entry in row))
    say(f"\n{comparison_tables.caption(results)}")
    width = console.width
    console.width = width if console.is_terminal else _WIDEST  # A file has no edge to fold at.
    console.print(table, soft_wrap=False)
    console.width = width
    for line in [*comparison_tables.remarks(results), *comparison_tables.notes(results)]:
        say(line)
    say(f"Table: {folder / comparison_tables.CSV}\nReport: {folder / REPORT}")
