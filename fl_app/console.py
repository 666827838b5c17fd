"""What a run shows in the terminal."""

import decimal
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeRemainingColumn

from fl_app.config import RunConfig
from fl_app.errors import UserError
from fl_app.records import Measured, RoundRecord, Summary
from strategies.reasons import printable

_PLAIN_LINES = 10
_MOST_SITES = 12

# Users' text is never markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def show_log(*packages: str, verbose: bool = False) -> None:
    """Print what these packages log, above the progress bar."""
    for package in packages:
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)


@contextmanager
def progress(config: RunConfig, first_round: int = 1) -> Iterator[Callable[[RoundRecord], None]]:
    """A bar with round, accuracy and time left; without a terminal, about ten lines."""
    total, told = config.num_server_rounds, set[str]()
    columns: list[ProgressColumn] = [
        TextColumn("round {task.completed}/{task.total}"),
        BarColumn(),
        TextColumn("{task.description}", markup=False),
    ]
    if config.privacy.mode != "central":  # There, a round's time tells the size of its cohort.
        columns.append(TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    row, scores = bar.add_task("", total=total, completed=first_round - 1), ""

    def on_round(record: RoundRecord) -> None:
        nonlocal scores
        scores = _scores(record) if record.evaluated_on else scores
        spent = "" if record.epsilon is None else f"ε {_rounded_up(record.epsilon):g}"
        text = "  ".join(filter(None, [scores, spent]))
        bar.update(row, completed=record.round, description=printable(text))
        if bar.disable and record.round % max(1, total // _PLAIN_LINES) == 0:
            say(f"round {record.round}/{total}  {text}".rstrip())
        news = [(record.skipped, f"skipped: {record.skipped}")] if record.skipped else []
        news += [
            (left.reason, f"{left.client} left out: {left.reason}") for left in record.left_out
        ]
        for reason, line in news:  # Each reason once; `metrics.jsonl` has them all.
            if reason not in told and len(told) < 2 * _PLAIN_LINES:
                told.add(reason)
                say(f"round {record.round}: {line}")

    with bar:
        yield on_round


def print_summary(summary: Summary, path: Path) -> None:
    """A few lines on how a run ended, and where its results are."""
    skipped = f", {summary.skipped_rounds} skipped" if summary.skipped_rounds else ""
    took = "" if summary.seconds is None else f" in {summary.seconds:,.1f} s"
    say(f"{summary.status.capitalize()}: {summary.rounds} rounds{skipped}{took}")
    if summary.evaluated_on:
        where = "the clients' pooled " if summary.evaluated_on == "clients" else ""
        say(f"{_scores(summary)}  (on {where}held-out data)")
    if len(summary.client_results) <= _MOST_SITES:
        for site in summary.client_results:
            say(f"  {site.client}: {_scores(site)}  ({site.examples:,} held-out examples)")
    if terms := summary.privacy:
        say(f"{terms.mode} privacy: ε = {summary.epsilon:.6g} at δ = {terms.delta:g}")
    for note in summary.notes:
        say(note)
    say(f"Run folder: {path}")


def require_learning(summary: Summary) -> None:
    """Raise `UserError` if no round moved the model."""
    if not summary.learned:
        cause = summary.last_skip or "the privacy budget does not cover one round"
        raise UserError(f"nothing was learned: {printable(cause)}")


def _rounded_up(epsilon: float) -> float:
    """To three digits, which must not flatter."""
    return float(decimal.Context(3, decimal.ROUND_CEILING).create_decimal(repr(epsilon)))


def _scores(scores: Measured) -> str:
    parts = [] if scores.accuracy is None else [f"accuracy {scores.accuracy:.1%}"]
    named = {"loss": scores.loss, **scores.metrics}
    parts += [f"{name} {'nan' if v is None else format(v, '.4g')}" for name, v in named.items()]
    return "  ".join(parts)


def say(text: str) -> None:
    """Print lines as plain text, above any progress bar."""
    console.print("\n".join(printable(line, None) for line in text.split("\n")))
