"""Each example, and the project of `fl-app new`, as its README runs it."""

import csv
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fl_app.commands import new, predict
from fl_app.errors import UserError
from simulation import simulate

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(config, out):
    return simulate(config, out=out, backend="inline", report=False)


def test_hospitals(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES / "hospitals", tmp_path / "hospitals"))
    runpy.run_path("make_files.py")
    summary = run("run.toml", "runs/first").summary
    assert summary.accuracy > 0.93
    assert {site.client for site in summary.client_results} == {"north", "south", "west"}
    predict.command(Path("runs/first"), Path("data/north.csv"), ["diagnosis"], Path("out.csv"))
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert sum(row["prediction"] == row["diagnosis"] for row in rows) > 0.93 * 300


def test_batchnorm(tmp_path):
    result = run(EXAMPLES / "batchnorm" / "run.toml", tmp_path)
    assert result.summary.accuracy > 0.9
    assert result.model[0][1].running_mean.abs().max() > 0


def test_flower_app():
    command = [Path(sys.executable).with_name("flower-simulation"), "--app", "."]
    command += ["--num-supernodes", "10", "--backend", "inline"]
    output = subprocess.check_output(command, cwd=EXAMPLES / "flower-app", text=True, timeout=120)
    assert "y = 3.00x + 1.00" in output


@pytest.mark.slow
def test_lora(tmp_path):
    pytest.importorskip("peft")
    result = run(EXAMPLES / "lora" / "run.toml", tmp_path)
    assert result.summary.accuracy > 0.85
    whole = sum(parameter.nbytes for parameter in result.model.parameters())
    assert result.summary.model_bytes < whole / 100


def test_a_new_project_learns_and_is_not_overwritten(tmp_path):
    new.command(tmp_path / "mine")
    assert run(tmp_path / "mine" / "run.toml", tmp_path / "run").summary.accuracy > 0.9
    with pytest.raises(UserError, match="not an empty folder"):
        new.command(tmp_path / "mine")
