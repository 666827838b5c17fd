"""The results of a comparison's runs, gathered by cell."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev

from fl_app.errors import UserError, describe
from fl_app.records import Summary
from fl_app.report.comparison_plan import Cell, Plan, read_plan
from fl_app.report.wording import bound, counted
from fl_app.run_folder import StoredRun, read_run


@dataclass(frozen=True)
class Spread:
    """A mean over seeds, and their sample standard deviation if there are several."""

    mean: float
    deviation: float | None


@dataclass(frozen=True)
class CellResult:
    """What came of a cell."""

    labels: Sequence[str]
    runs: Sequence[StoredRun]
    """Those that ended and learned. Only these are averaged."""
    status: str
    """`ok`, `partial`, `refused`, `failed` or `not run`."""
    remarks: Sequence[str]
    """Why runs are missing or rounds were skipped."""

    @property
    def summaries(self) -> list[Summary]:
        return [run.summary for run in self.runs if run.summary]

    @property
    def notes(self) -> list[str]:
        """What every reader of the runs' results must be told."""
        return list(dict.fromkeys(note for summary in self.summaries for note in summary.notes))

    @property
    def epsilon(self) -> float | None:
        """The most that any one of the runs spent."""
        return max((s.epsilon for s in self.summaries if s.epsilon is not None), default=None)

    def spread(self, field: str) -> Spread | None:
        """A summary's field or a task's metric over the seeds, or None unless each has it."""
        values = [
            getattr(s, field, None) if field in Summary.model_fields else s.metrics.get(field)
            for s in self.summaries
        ]
        known = [value for value in values if value is not None]
        if not known or len(known) < len(values):
            return None
        return Spread(fmean(known), stdev(known) if len(known) > 1 else None)


@dataclass(frozen=True)
class Results:
    """A comparison as far as it has come."""

    plan: Plan
    cells: Sequence[CellResult]
    privacy_notes: Sequence[str]
    """What the runs give away together."""

    @property
    def score(self) -> str:
        """The field that cells are judged by."""
        return "accuracy" if any(cell.spread("accuracy") for cell in self.cells) else "loss"


def ended(summary: Summary | None) -> bool:
    """Whether a run has nothing left to do."""
    return summary is not None and summary.status in ("finished", "budget spent")


def read_results(folder: Path) -> Results:
    """Gather whatever the runs have written. A run that cannot be read counts as failed."""
    plan = read_plan(folder)
    runs, failures = {}, dict(plan.failures)
    for name in dict.fromkeys(name for cell in plan.cells for name in cell.runs):
        try:
            if (folder / name).exists():
                runs[name] = _without_clients(read_run(folder / name))
        except UserError as error:
            failures.setdefault(name, describe(error))
    cells = [_result(cell, runs, failures) for cell in plan.cells]
    return Results(plan, cells, list(_privacy_notes(list(runs.values()))))


def _without_clients(run: StoredRun) -> StoredRun:
    """Thousands of runs are held at once, and their lists of clients are most of their size."""
    summary = run.summary and run.summary.model_copy(update={"client_results": [], "census": None})
    return replace(run, summary=summary)


def _result(cell: Cell, runs: dict[str, StoredRun], failures: dict[str, str]) -> CellResult:
    if cell.refused:
        return CellResult(cell.labels, [], "refused", [cell.refused])
    good, problems, skipped = [], [], []
    for name in cell.runs:
        run = runs.get(name)
        if run and run.summary and ended(run.summary):
            if run.summary.learned:
                good.append(run)
                skipped += [record.skipped for record in run.records if record.skipped]
            else:
                cause = run.summary.last_skip or run.summary.status
                problems.append(f"nothing was learned: {cause}")
        elif name in failures:
            problems.append(failures[name])
    remarks = list(dict.fromkeys(problems))
    if skipped:
        remarks.append(f"{counted(len(skipped), 'round')} skipped in all: {skipped[-1]}")
    if not good:
        return CellResult(cell.labels, [], "failed" if problems else "not run", remarks)
    if len(good) < len(cell.runs):
        remarks.insert(0, f"only {len(good)} of {len(cell.runs)} seeds gave a result")
    return CellResult(
        cell.labels, good, "ok" if len(good) == len(cell.runs) else "partial", remarks
    )


def _privacy_notes(runs: Sequence[StoredRun]) -> Iterator[str]:
    spent: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for run in runs:  # Also those that failed: what they released is released.
        last = run.summary or (run.records[-1] if run.records else None)
        if last and last.epsilon and not run.config.privacy.reproducible_noise:
            spent[run.config.privacy.mode].append((last.epsilon, run.config.privacy.delta))
    for mode, pairs in spent.items():
        if len(pairs) > 1:
            epsilon, delta = map(sum, zip(*pairs, strict=True))
            yield (
                f"Private runs on the same data add up: these {len(pairs)} in mode {mode} spend "
                f"at most ε = {bound(epsilon)} at δ = {bound(delta)} together."
            )
    if spent and any(not r.config.private or r.config.privacy.reproducible_noise for r in runs):
        yield "Other runs here used the same data with no guarantee, so the whole has none."
