"""The report of one run. It draws what the records hold, and they hold only what privacy allows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import attrgetter
from statistics import median

import numpy as np
from rich.filesize import decimal

from fl_app.config import RunConfig, to_settings
from fl_app.cost import against_raw_data
from fl_app.records import Census, RoundRecord, Summary
from fl_app.report import charts
from fl_app.report.page import Page, Section, Table
from fl_app.report.wording import (
    MEANINGS,
    MISSING,
    bound,
    counted,
    model_name,
    number,
    percent,
    short,
    spelling,
)
from fl_app.run_folder import StoredRun

_ROWS = 24
_COLUMNS = 60
_NAMES = 6


def page(name: str, run: StoredRun) -> Page:
    """The page of a run that has finished, has stopped or is still going."""
    config, records, summary = run.config, run.records, run.summary
    sections = [*_scores(run), _privacy(run), _traffic(run), _drift(records)]
    if summary:
        sections += [_label_mix(summary.census), _spread(summary)]
    shown = [section for section in sections if section and section.chart]
    sections = [*shown, _left_out(run), _clients(summary), _settings(config)]
    return Page(
        f"Run {name}",
        _lead(config, summary, len(records)),
        [*_state(run), *_notes(run)],
        list(_figures(summary)) if summary else [],
        [section for section in sections if section],
    )


def _notes(run: StoredRun) -> list[str]:
    """What every reader of a run's results must be told, also when it has left no summary."""
    if run.summary:
        return run.summary.notes
    seeded = run.config.privacy.reproducible_noise
    return ["NOT PRIVATE: the noise came from the seed, so ε promises nothing."] if seeded else []


def _lead(config: RunConfig, summary: Summary | None, rounds: int) -> str:
    clients = counted(summary.clients, "client") if summary and summary.clients else "Clients"
    rule, attack = config.strategy.name, config.attack
    task = "their tables" if config.task.name == "table" else short(config.task.name)
    name = model_name(config.task.name, config.task.model)
    model = f"the model {name}" if name else "the task's own model"
    text = (
        f"{clients} trained {model} on {task} for "
        f"{counted(rounds, 'round')}. The server combined their updates with {short(rule)}"
    )
    meaning = MEANINGS["strategy.name"].get(rule)
    if config.private:  # Which changes how updates are weighed.
        text += f", with privacy.mode = {config.privacy.mode}."
    else:
        text += f": {meaning}." if meaning else "."
    if attack.name != "none":
        meaning = MEANINGS["attack.name"][attack.name]
        text += f" {attack.fraction * 100:g}% of the clients attacked by {attack.name} ({meaning})."
    return text


def _state(run: StoredRun) -> Iterator[str]:
    done = f"{len(run.records):,} of {counted(run.config.num_server_rounds, 'round')}"
    if run.summary is None:
        yield f"This run is still going or was killed, after {done}."
    elif run.summary.status != "finished":
        cause = f": {run.summary.error}" if run.summary.error else "."
        yield f"This run stopped after {done} ({run.summary.status}){cause}"
    for reason, count in Counter(r.skipped for r in run.records if r.skipped).most_common(3):
        yield f"The model stayed as it was in {counted(count, 'round')}: {reason}."


def _figures(summary: Summary) -> Iterator[tuple[str, str]]:
    if summary.accuracy is not None:
        yield "Final accuracy", percent(summary.accuracy)
    yield "Final loss", number(summary.loss)
    yield from ((name, number(value)) for name, value in summary.metrics.items())
    if summary.privacy:
        warning = " (NOT PRIVATE)" if summary.privacy.not_private else ""
        yield f"ε at δ = {summary.privacy.delta:g}", bound(summary.epsilon) + warning
    if summary.bytes_down is not None and summary.bytes_up is not None:
        yield "Training traffic", decimal(summary.bytes_down + summary.bytes_up)
    if summary.seconds is not None:
        yield "Time in rounds", f"{summary.seconds:,.1f} s"
    yield "Parameters", f"{summary.parameters:,}"


def _by_round(records: Sequence[RoundRecord], field: str) -> charts.Points:
    return list(map(attrgetter("round", field), records))


def _scores(run: StoredRun) -> Iterator[Section]:
    records = run.records
    on_server = any(record.evaluated_on == "server" for record in records)
    name = "the server's test set" if on_server else "the clients' held-out examples"
    text = f"Of the global model, on {name}."
    if run.config.private:
        text += " That data is outside the privacy guarantee: these scores are exact."
    accuracy = [(name, _by_round(records, "accuracy"))]
    yield Section("Accuracy", text, charts.lines(accuracy, percent=True))
    losses = [(name, _by_round(records, "loss"))]
    losses.append(("the clients' training batches", _by_round(records, "train_loss")))
    yield Section("Loss", f"Lower is better. {text}", charts.lines(losses))
    for metric in list(run.summary.metrics if run.summary else ())[:_NAMES]:
        points = [(record.round, record.metrics.get(metric)) for record in records]
        yield Section(metric, text, charts.lines([(name, points)]))


def _privacy(run: StoredRun) -> Section | None:
    privacy = run.config.privacy
    if not run.config.private:
        return None
    text = f"Mode {privacy.mode}: {MEANINGS['privacy.mode'][privacy.mode]}. Lower is more private."
    if privacy.mode != "central":
        text += " The line is the client that has spent most."
    if privacy.reproducible_noise:
        text = "NOT PRIVATE: this is what the same noise would have spent, had it been secret."
    series = [(f"ε at δ = {privacy.delta:g}", _by_round(run.records, "epsilon"))]
    budget = ("budget", privacy.epsilon) if privacy.epsilon else None
    return Section("Privacy spent", text, charts.lines(series, level=budget))


def _traffic(run: StoredRun) -> Section | None:
    records = [r for r in run.records if r.bytes_down is not None and r.bytes_up is not None]
    if not records:
        return None
    totals = list(accumulate((r.bytes_down or 0) + (r.bytes_up or 0) for r in records))
    down = sum(record.bytes_down or 0 for record in records)
    text = f"Training sent {decimal(down)} to the clients and {decimal(totals[-1] - down)} back."
    raw = run.summary.census.data_bytes if run.summary and run.summary.census else None
    if raw:
        text += f" {against_raw_data(totals[-1], raw)}"
    if evaluation := sum(record.bytes_evaluation or 0 for record in records):
        text += f" Evaluation sent another {decimal(evaluation)}."
    unit, size = ("GB", 1e9) if max(totals[-1], raw or 0) > 2e9 else ("MB", 1e6)
    points = [(r.round, total / size) for r, total in zip(records, totals, strict=True)]
    level = ("the raw data", raw / size) if raw else None
    chart = charts.lines([(f"{unit} so far, both ways", points)], level=level)
    return Section("Traffic", text, chart)


def _drift(records: Sequence[RoundRecord]) -> Section:
    text = "How far a client's model moves from the global one in a round of training."
    return Section("Client drift", text, charts.lines([("median", _by_round(records, "drift"))]))


def _label_mix(census: Census | None) -> Section | None:
    holdings = [holding for holding in census.holdings if holding.labels] if census else []
    if not census or not holdings:
        return None
    sample = holdings[:: -(-len(holdings) // _COLUMNS)]
    counts, names = np.array([holding.labels for holding in sample]), census.classes
    if len(names) > len(charts.COLOURS):
        common = np.argsort(-counts.sum(0), kind="stable")[: len(charts.COLOURS) - 1]
        counts = np.column_stack([counts[:, common], counts.sum(1) - counts[:, common].sum(1)])
        names = [*(names[index] for index in common), "all others"]
    text = f"Training examples by label, a column for each of {counted(len(sample), 'client')}."
    if len(sample) <= _NAMES:
        text += f" From the left: {', '.join(holding.client for holding in sample)}."
    return Section("Label mix", text, charts.stacks(counts, names))


def _spread(summary: Summary) -> Section | None:
    for field, show in (("accuracy", percent), ("loss", number)):
        scored = [r for r in summary.client_results if getattr(r, field) is not None]
        if values := [getattr(result, field) for result in scored]:
            text = (
                f"The final model on the held-out examples of {counted(len(values), 'client')}: "
                f"lowest {show(min(values))}, median {show(median(values))}, "
                f"highest {show(max(values))}."
            )
            chart = charts.histogram(values, field, percent=field == "accuracy")
            return Section(f"{field.capitalize()} across clients", text, chart)
    return None


def _left_out(run: StoredRun) -> Section:
    clients: dict[str, Counter[str]] = defaultdict(Counter)
    for record in run.records:
        for left in record.left_out:
            clients[left.reason][left.client] += 1
    if not clients and run.config.private:
        text = (
            "Facts about single clients would escape a privacy guarantee, so their labels, scores, "
            "losses and drift are not recorded, nor who was left out."
        )
        if run.config.privacy.mode == "central":
            text += " Nor are traffic and times, which would tell how many took part in a round."
        return Section("What is not shown", text, wide=True)
    if not clients:
        return Section("Left out", "Every sampled client's update reached the rule.", wide=True)
    rows = []
    for reason, times in sorted(clients.items(), key=lambda item: -item[1].total())[:_ROWS]:
        who = ", ".join(f"{name} ({count:,})" for name, count in times.most_common(_NAMES))
        more = f" and {len(times) - _NAMES:,} more" if len(times) > _NAMES else ""
        rows.append([reason, f"{times.total():,}", who + more])
    text = "Updates that never reached the rule. Those that the rule outvoted are not counted."
    if len(clients) > _ROWS:
        text += f" These are the commonest of {len(clients):,} reasons; metrics.jsonl has all."
    return Section(
        "Left out", text, table=Table(["Why", "Times", "Who"], rows, range(1, 2)), wide=True
    )


def _clients(summary: Summary | None) -> Section | None:
    if not summary or not (results := summary.client_results):
        return None
    holdings = summary.census.holdings if summary.census else []
    sizes = {holding.client: f"{holding.examples:,}" for holding in holdings}
    text = "The final model on each client's own held-out examples."
    if len(results) > _ROWS:
        text += f" These are the {_ROWS} of {len(results):,} that it serves worst."
        results = sorted(results, key=lambda r: (r.accuracy or 0, -(r.loss or 0)))[:_ROWS]
    rows = [
        [
            r.client,
            sizes.get(r.client, MISSING),
            f"{r.examples:,}",
            percent(r.accuracy),
            number(r.loss),
        ]
        for r in results
    ]
    table = Table(["Client", "Trains on", "Held out", "Accuracy", "Loss"], rows, range(1, 5))
    return Section("Clients", text, table=table, wide=True, folded=len(rows) > _NAMES)


def _settings(config: RunConfig) -> Section:
    rows = [[key, spelling(value)] for key, value in to_settings(config).items() if value != ""]
    return Section("Settings", table=Table(["Key", "Value"], rows), wide=True, folded=True)
