"""A user's models, task and rule, from their files to the saved model."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fl_app.tasks.catalogue import build_model
from simulation import simulate

PROJECT = Path(__file__).with_name("own-project")
ASSIGNED_LOSS = """
import torch
from fl_app import Task

class Smoothed(Task):
    def __init__(self, config):
        super().__init__(config)
        self.loss = torch.nn.CrossEntropyLoss(label_smoothing=0.01)

    def model(self):
        return torch.nn.Linear(2, 2)

    def client_data(self, client):
        points = torch.randn(100, 2, generator=torch.Generator().manual_seed(client.index))
        return torch.utils.data.TensorDataset(points, (points[:, 0] > 0).long())
"""


def run(out, task, changes):
    settings = {"task.name": f"{PROJECT}/simulation.py:{task}", "num-supernodes": 4}
    settings |= {"num-server-rounds": 12} | changes
    return simulate(settings, out=out, backend="inline", report=False)


@pytest.mark.parametrize("trainer", ["auto", "per-client"])
@pytest.mark.parametrize(
    ("model", "dtype"),
    [("Tied", torch.float32), ("float16", torch.float16), ("bfloat16", torch.bfloat16)],
)
def test_a_model_with_every_awkward_layer_learns(tmp_path, model, dtype, trainer):
    changes = {"task.model": f"{PROJECT}/deploy.py:{model}", "train.trainer": trainer}
    result = run(tmp_path, "Words", changes)
    first, last = build_model(result.task), result.model
    assert result.summary.accuracy > 0.85
    assert torch.equal(last.frozen.weight, first.frozen.weight)
    assert not torch.equal(last.embedding.weight, first.embedding.weight)
    assert not torch.equal(last.middle[0].running_var, first.middle[0].running_var)
    assert last.middle[0].num_batches_tracked == 12 * 4
    saved = load_file(tmp_path / "model.safetensors")
    assert torch.equal(saved["out.weight"], saved["embedding.weight"])
    assert saved["out.weight"].dtype == dtype
    # The embedding once, BatchNorm's four vectors, a layer, a bias and an int64 counter.
    travelling = (12 * 16 + 4 * 32 + 33 * 16 + 12) * dtype.itemsize + 8
    assert result.history[0].bytes_up == 4 * travelling


def test_an_own_step_and_an_own_rule_are_what_moves_the_model(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    changes = {"strategy.name": f"{PROJECT}/strategies.py:Halfway", "num-server-rounds": 3}
    result = run(tmp_path, "Counting", changes)
    moved = result.model.out.bias - build_model(result.task).out.bias
    assert moved.tolist() == pytest.approx([3 * 4 / 2] * 12)
    assert "per-client" in caplog.text.lower()


def test_a_loss_that_is_assigned_counts_as_much_as_one_that_is_defined(tmp_path):
    (tmp_path / "task.py").write_text(ASSIGNED_LOSS)
    settings = {"task.name": f"{tmp_path}/task.py:Smoothed", "num-supernodes": 2}
    settings["num-server-rounds"] = 2
    batched, plain = (
        simulate(
            settings | {"train.trainer": name}, out=tmp_path / name, backend="inline", report=False
        )
        for name in ("cohort", "per-client")
    )
    torch.testing.assert_close(batched.model.weight, plain.model.weight, atol=1e-5, rtol=0)


def test_a_project_whose_files_have_our_packages_names_runs_on_ray(tmp_path):
    project = shutil.copytree(PROJECT, tmp_path / "project")
    settings = "task.name=simulation.py:Words task.model=deploy.py:Tied"
    settings += " strategy.name=strategies.py:Halfway num-supernodes=4 num-server-rounds=25"
    command = [Path(sys.executable).with_name("flower-simulation"), "--backend", "ray"]
    command += ["--run-config", settings, "--out", "run"]
    subprocess.run(command, cwd=project, check=True, timeout=180)
    assert json.loads((project / "run" / "summary.json").read_text())["accuracy"] > 0.85
