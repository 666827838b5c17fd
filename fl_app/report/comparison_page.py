"""The report of a comparison, for someone who did not run it."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean

from fl_app.config import Settings, to_settings
from fl_app.report import charts
from fl_app.report import comparison_tables as tables
from fl_app.report.comparison import CellResult, Results
from fl_app.report.page import Page, Section, Table
from fl_app.report.wording import (
    MEANINGS,
    counted,
    model_name,
    number,
    percent,
    short,
    spelled,
    spelling,
)

_PANELS = 12


def page(results: Results) -> Page:
    """The page of a comparison, finished or not."""
    grid, shared = tables.arrange(results), _shared_settings(results)
    key = tables.KEY if results.score == "accuracy" else ()
    settings = Table(["Key", "Value"], [[name, spelling(value)] for name, value in shared.items()])
    text = f"{tables.caption(results)} {_verdict(results, grid)}"
    overview, remarks = tables.overview(results), tables.remarks(results)
    sections = [
        Section("Results", text, table=overview, key=key, footnotes=remarks, wide=True),
        *_curves(results, grid),
        *_glossary(results),
        Section("Every cell", table=tables.details(results), wide=True, folded=True),
        Section("Settings of every run", table=settings, wide=True, folded=True),
    ]
    *names, last = (axis.name.removesuffix(".name") for axis in results.plan.axes)
    title = f"Comparison by {', '.join(names)} and {last}" if names else f"Comparison by {last}"
    return Page(title, _lead(results, shared), tables.notes(results), [], sections)


def _shared_settings(results: Results) -> Settings:
    every = [to_settings(run.config) for cell in results.cells for run in cell.runs]
    first = every[0] if every else {}
    return {k: v for k, v in first.items() if v != "" and all(one[k] == v for one in every)}


def _lead(results: Results, shared: Settings) -> str:
    runs = [run for cell in results.cells for run in cell.runs]
    text = (
        f"{counted(len(results.cells), 'cell')}, with {counted(results.plan.seeds, 'seed')} each."
    )
    clients = {summary.clients for cell in results.cells for summary in cell.summaries}
    named = {"task.name": "task", "task.model": "model", "strategy.name": "rule"}
    if not all(model_name(run.config.task.name, run.config.task.model) for run in runs):
        del named["task.model"]
    facts = [f"{named[key]} {short(spelling(shared[key]))}" for key in named if key in shared]
    if len(clients) == 1 and (count := clients.pop()):
        facts.append(counted(count, "client"))
    if (fraction := shared.get("fraction-train", 1)) != 1:
        facts.append(f"{float(fraction) * 100:g}% of them a round")
    if shared.get("task.name") in ("digits", "fashion-mnist") and "task.partition" in shared:
        uneven = shared["task.partition"] in ("dirichlet", "quantity") and "task.alpha" in shared
        alpha = f" (α = {shared['task.alpha']})" if uneven else ""
        facts.append(f"data split by {shared['task.partition']}{alpha}")
    if "num-server-rounds" in shared:
        facts.append(counted(int(shared["num-server-rounds"]), "round"))
    if facts:
        text += f" In every run: {', '.join(facts)}."
    if "attack.fraction" in shared and any(run.config.attack.name != "none" for run in runs):
        text += f" In an attack, {float(shared['attack.fraction']) * 100:g}% of the clients attack."
    return text


def _verdict(results: Results, grid: tables.Grid) -> str:
    """Which row does best in its worst column, among those that have a result in all."""
    sign, show = (1, percent) if results.score == "accuracy" else (-1, number)
    worst = {}
    for name, row in grid.rows.items():
        spreads = [s for c in row if c.status == "ok" and (s := c.spread(results.score))]
        if len(spreads) == len(row):
            worst[name] = min(spreads, key=lambda spread: sign * spread.mean)
    if len(worst) < 2:
        return ""
    ranked = sorted(worst, key=lambda name: -sign * worst[name].mean)
    first, second, last = (worst[ranked[place]] for place in (0, 1, -1))
    judged = "Judged by each row's worst cell, the" if grid.across else "The"
    text = f"{judged} best is {ranked[0]} ({show(first.mean)})"
    if abs(first.mean - second.mean) <= max(first.deviation or 0, second.deviation or 0):
        text += f", but {ranked[1]} ({show(second.mean)}) is as close as seeds are to each other"
        if len(ranked) == 2:
            return f"{text}."
    return f"{text}. The worst is {ranked[-1]} ({show(last.mean)})."


def _curves(results: Results, grid: tables.Grid) -> Iterator[Section]:
    score, rows = results.score, list(grid.rows.items())[: len(charts.COLOURS)]
    text = "The mean over seeds." if results.plan.seeds > 1 else ""
    if len(rows) < len(grid.rows) or len(grid.columns) > _PANELS:
        text += f" At most {len(charts.COLOURS)} rows and {_PANELS} columns are drawn."
    for index, column in enumerate(grid.columns[:_PANELS]):
        series = [(name, _mean_curve(row[index], score)) for name, row in rows]
        if chart := charts.lines(series, percent=score == "accuracy"):
            where = f"{grid.across} = {column}" if grid.across else "By round"
            yield Section(where, f"{score.capitalize()} by round. {text}", chart)


def _mean_curve(cell: CellResult, score: str) -> charts.Points:
    values = defaultdict(list)
    for run in cell.runs:
        for record in run.records:
            if (value := getattr(record, score)) is not None:
                values[record.round].append(value)
    return [(at, fmean(seen)) for at, seen in values.items() if len(seen) == len(cell.runs)]


def _glossary(results: Results) -> Iterator[Section]:
    rows = []
    for axis in results.plan.axes:
        for variant in axis.variants:
            pairs = variant.settings.items()
            said = [MEANINGS[k][str(v)] for k, v in pairs if str(v) in MEANINGS.get(k, ())]
            if list(variant.settings) != [axis.name]:
                said.append(spelled(variant.settings) or "no setting is changed")
            if said:
                rows.append([variant.label, "; ".join(said)])
    if rows:
        yield Section("What the names mean", table=Table(["Name", "Meaning"], rows), wide=True)
