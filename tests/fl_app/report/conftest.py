"""Run folders written by hand, so that a report's numbers have a known source."""

import pytest

from fl_app.config import load_config, to_toml
from fl_app.records import RoundRecord, Summary
from fl_app.report.comparison_plan import Axis, Cell, Plan, Variant


@pytest.fixture
def stored_run(tmp_path):
    def write(records, summary=None, settings=None, name="run"):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        (folder / "config.toml").write_text(to_toml(load_config(settings or {})))
        lines = [
            RoundRecord(round=number, **record).model_dump_json() + "\n"
            for number, record in enumerate(records, 1)
        ]
        (folder / "metrics.jsonl").write_text("".join(lines))
        if summary is not None:
            fields = {"status": "finished", "parameters": 10, "model_bytes": 40, **summary}
            text = Summary(rounds=len(records), **fields).model_dump_json()
            (folder / "summary.json").write_text(text)
        return folder

    return write


@pytest.fixture
def stored_comparison(tmp_path, stored_run):
    def write(summaries, settings=None):
        """One axis, with a list of summaries for each of its labels."""
        cells = []
        for index, (label, seeds) in enumerate(summaries.items()):
            runs = [f"runs/{index}-{seed}" for seed in range(len(seeds))]
            for run, summary in zip(runs, seeds, strict=True):
                stored_run([{"accuracy": summary.get("accuracy")}], summary, settings, run)
            cells.append(Cell(labels=[label], runs=runs))
        variants = [Variant(label=label, settings={"task.data": label}) for label in summaries]
        axes = [Axis(name="choice", variants=variants)]
        plan = Plan(base={}, root=tmp_path, axes=axes, seeds=len(seeds), cells=cells)
        (tmp_path / "comparison.json").write_text(plan.model_dump_json())
        return tmp_path

    return write
