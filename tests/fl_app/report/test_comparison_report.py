import csv
import io
import json

import pytest

from fl_app.errors import UserError
from fl_app.report import comparison_page, comparison_tables
from fl_app.report.comparison import read_results

PRIVATE = {"privacy.mode": "central", "privacy.epsilon": 2}


def rows(results):
    return list(csv.DictReader(io.StringIO(comparison_tables.to_csv(results))))


def test_cells_hold_the_mean_and_sample_deviation(stored_comparison):
    accuracies = {"a": [0.7, 0.8, 0.9], "b": [0.5, 0.5, 0.5]}
    cells = {label: [{"accuracy": x} for x in seeds] for label, seeds in accuracies.items()}
    results = read_results(stored_comparison(cells))
    table = comparison_tables.overview(results)
    assert [(name, entry.text, entry.shade) for name, entry in table.rows] == [
        ("a", "80.0 ± 10.0", "best"),
        ("b", "50.0 ± 0.0", "far"),
    ]
    assert float(rows(results)[0]["accuracy_std"]) == pytest.approx(0.1)
    verdict = comparison_page.page(results).sections[0].text
    assert verdict.endswith("The best is a (80.0%). The worst is b (50.0%).")


def test_a_lead_within_the_spread_is_not_sold_as_a_win(stored_comparison):
    cells = {"a": [{"loss": 1.0}, {"loss": 2.0}], "b": [{"loss": 1.4}, {"loss": 1.4}]}
    verdict = comparison_page.page(read_results(stored_comparison(cells))).sections[0].text
    assert "best is b (1.4), but a (1.5) is as close as seeds are" in verdict


def test_runs_that_stopped_or_learned_nothing_are_not_averaged(stored_comparison):
    stopped = {"accuracy": 0.1, "status": "interrupted"}
    idle = {"accuracy": 0.1, "skipped_rounds": 1, "last_skip": "too few voters"}
    cells = {"some": [{"accuracy": 0.9}, stopped], "idle": [idle, idle], "none": [stopped, stopped]}
    some, idle, none = rows(read_results(stored_comparison(cells)))
    assert (some["status"], some["seeds"], some["accuracy_mean"]) == ("partial", "1", "0.9")
    assert (idle["status"], idle["remarks"]) == ("failed", "nothing was learned: too few voters")
    assert (none["status"], none["accuracy_mean"]) == ("not run", "")


def test_epsilon_adds_up_over_runs_and_over_failed_ones_too(stored_comparison):
    cells = {"a": [{"accuracy": 0.5, "epsilon": 2.0}, {"epsilon": 0.5, "status": "failed"}]}
    results = read_results(stored_comparison(cells, PRIVATE))
    said = "these 2 in mode central spend at most ε = 2.5 at δ = 2e-05"
    assert said in rows(results)[0]["notes"]
    assert said in comparison_page.page(results).notes[0]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1"])
def test_a_spreadsheet_finds_no_formula(stored_comparison, text):
    summary = {"accuracy": 0.5, "notes": [text], "metrics": {text: -1.0}}
    written = comparison_tables.to_csv(read_results(stored_comparison({text: [summary]})))
    header, row = csv.reader(io.StringIO(written))
    risky = [entry for entry in header + row if entry.lstrip().startswith(tuple("=+-@"))]
    assert risky == ["-1.0"]


def test_a_damaged_run_fails_alone_and_a_newer_format_is_refused(stored_comparison):
    folder = stored_comparison({"a": [{"accuracy": 0.5}], "b": [{"accuracy": 0.5}]})
    (folder / "runs/1-0/summary.json").write_text("{")
    assert [cell.status for cell in read_results(folder).cells] == ["ok", "failed"]
    (folder / "comparison.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(UserError, match="format 2"):
        read_results(folder)


@pytest.mark.parametrize(("task", "named"), [("digits", True), ("task.py:Mine", False)])
def test_a_built_in_model_is_named_only_where_it_was_trained(stored_comparison, task, named):
    results = read_results(stored_comparison({"a": [{"accuracy": 0.5}]}, {"task.name": task}))
    assert ("model mlp" in comparison_page.page(results).lead) == named
