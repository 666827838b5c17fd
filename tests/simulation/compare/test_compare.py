import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fl_app.errors import UserError
from simulation import simulate
from simulation.cli import app

QUICK = "num-server-rounds=3 task.model=logistic"
RULES = """
import os
from pathlib import Path

from strategies.rules import Median


class Fragile(Median):
    def combine(self, updates):
        if Path("broken").exists():
            raise RuntimeError("[/bold] \\x1b[2J broke")
        return super().combine(updates)


class Interrupted(Median):
    calls = 0

    def combine(self, updates):
        self.calls += 1
        if self.calls == 3:
            raise KeyboardInterrupt
        return super().combine(updates)


class DiesOnce(Median):
    def combine(self, updates):
        if not Path("died").exists():
            Path("died").touch()
            os._exit(1)
        return super().combine(updates)
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rules.py").write_text(RULES)


def compare(arguments):
    command = ["compare", "--backend", "inline", *shlex.split(arguments)]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def table(folder="grid"):
    with Path(folder, "results.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("grid/runs").glob("*/summary.json")}


def alone(settings):
    return simulate(f"{QUICK} {settings}", backend="inline", report=False).summary


def test_a_cell_is_the_mean_of_the_same_runs_done_alone():
    axes = "--vary attack.name=none,sign-flip --vary strategy.name=fedavg,median"
    output = compare(f"-c '{QUICK}' {axes} --seeds 2 --out grid").output
    settings = "attack.name=sign-flip strategy.name=median"
    first, second = (alone(f"{settings} seed={seed}").accuracy for seed in (0, 1))
    mean, deviation = (first + second) / 2, abs(first - second) / 2**0.5
    assert float(table()[3]["accuracy_mean"]) == pytest.approx(mean)
    (line,) = (line for line in output.splitlines() if line.startswith(" median"))
    assert line.rstrip().endswith(f"{mean * 100:.1f} ± {deviation * 100:.1f}")
    assert list(Path("grid").rglob("*.html")) == [Path("grid/report.html")]


def test_it_survives_failed_and_refused_cells_and_retries_only_the_failed():
    Path("broken").touch()
    arguments = f"-c '{QUICK}' --vary strategy.name=rules.py:Fragile,medain,median --out grid"
    result = compare(arguments)
    assert result.exit_code == 0
    assert [row["status"] for row in table()] == ["failed", "refused", "ok"]
    assert "[/bold]  [2J broke" in result.output
    assert "[2J broke" in Path("grid/report.html").read_text()

    before = stamps()
    Path("broken").unlink()
    compare(arguments)
    assert [row["status"] for row in table()] == ["ok", "refused", "ok"]
    assert [path.parent.name[:7] for path, _ in stamps().items() - before.items()] == ["Fragile"]


def test_an_interrupted_grid_has_a_report_and_resumes_to_the_same_result():
    result = compare(f"-c '{QUICK}' --vary strategy.name=median,rules.py:Interrupted --out grid")
    assert result.exit_code == 130
    assert result.output.endswith("flower-simulation compare --resume grid\n")
    assert [row["status"] for row in table()] == ["ok", "not run"]
    assert Path("grid/report.html").exists()
    compare("--resume grid")  # The rule would stop a third time in one go, so this is a resume.
    whole, resumed = table()
    assert resumed["loss_mean"] == whole["loss_mean"] != ""


def test_a_grid_is_changed_only_by_resume_which_keeps_its_runs():
    compare(f"-c '{QUICK}' --vary strategy.name=fedavg --out grid")
    before = stamps()
    with pytest.raises(UserError, match="holds another comparison"):
        compare(f"-c '{QUICK}' --vary strategy.name=median --out grid")
    with pytest.raises(UserError, match="not empty"):
        compare("--vary strategy.name=median --out .")
    compare("--resume grid --vary strategy.name=fedavg,median --seeds 2")
    assert [row["seeds"] for row in table()] == ["2", "2"]
    assert before.items() < stamps().items()


def test_no_result_at_all_is_an_error():
    with pytest.raises(UserError, match="no run gave a result"):
        compare(f"-c '{QUICK} num-supernodes=4' --vary strategy.name=bulyan --out grid")
    assert "too few voters" in table()[0]["remarks"]


def test_not_private_reaches_every_output():
    privacy = "privacy.epsilon=4 privacy.reproducible-noise=true"
    result = compare(f"-c '{QUICK} {privacy}' --vary privacy.mode=none,central --out grid")
    assert ["NOT PRIVATE" in row["notes"] for row in table()] == [False, True]
    for text in (result.output, Path("grid/report.html").read_text()):
        assert "(NOT PRIVATE)" in text
        assert "(ε" not in text


def test_on_ray_it_outlives_a_worker_and_gives_the_inline_bits():
    command = [Path(sys.executable).with_name("flower-simulation"), "compare", "-c", QUICK]
    command += ["--vary", "strategy.name=median,rules.py:DiesOnce", "--out", "grid"]
    command += ["--seeds", "2", "--backend-config", '{"init_args": {"num_cpus": 2}}']
    subprocess.run(command, check=True, timeout=300, capture_output=True)
    assert Path("died").exists()
    assert [row["seeds"] for row in table()] == ["2", "2"]
    summaries = Path("grid/runs").glob("*-seed0-*/summary.json")
    losses = [json.loads(path.read_text())["loss"] for path in summaries]
    assert losses == [alone("strategy.name=median").loss] * 2


def test_a_private_grid_keeps_a_bad_cell_out_of_its_files():
    Path("t.csv").write_text("dose,ill\n1,no\nJane,yes\n")
    columns = "dose.scale = 2\nill.categories = ['no', 'yes']"
    Path("s.toml").write_text(f"format = 1\nlabel = 'ill'\n[columns]\n{columns}")
    settings = "task.name=table task.data=t.csv task.schema=s.toml privacy.epsilon=4"
    with pytest.raises(UserError, match="no run gave a result"):
        compare(f"-c '{settings}' --vary privacy.mode=record --out grid")
    assert "line 3, column 'dose': not a number" in table()[0]["remarks"]
    assert not [path for path in Path("grid").glob("*.*") if b"Jane" in path.read_bytes()]
