import html
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fl_app.report import charts, write_report
from simulation import simulate

FL_APP = Path(sys.executable).with_name("fl-app")
QUICK = {"num-server-rounds": 3, "task.model": "logistic"}


def read(report):
    """A report's words, and its sections' titles."""
    source = report.read_text()
    body = re.sub(r"<svg.*?</svg>|<style.*?</style>", "", source, flags=re.DOTALL)
    words = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())
    return words, re.findall(r"<(?:h2|summary)>(.*?)<", source)


def test_a_run_leaves_a_report_of_its_own_numbers(tmp_path):
    result = simulate(QUICK | {"attack.name": "nan"}, out=tmp_path / "run", backend="inline")
    words, titles = read(result.folder / "report.html")
    assert titles == [
        *("Accuracy", "Loss", "Traffic", "Client drift", "Label mix", "Accuracy across clients"),
        *("Left out", "Clients", "Settings"),
    ]
    assert f"Final accuracy {result.summary.accuracy:.1%}" in words
    first, second = (left.client for left in result.history[0].left_out)
    assert f"NaN or Inf in the update 6 {first} (3), {second} (3)" in words
    # 650 weights of 4 bytes, 20 clients, 3 rounds; 1,437 images of 64 pixels and a label.
    assert "sent 156.0 kB to the clients and 156.0 kB back" in words
    assert "would take 93.4 kB: federated training sends 3.34 times more" in words


@pytest.mark.parametrize("mode", ["central", "local"])
def test_a_private_run_shows_epsilon_and_nothing_about_any_client(tmp_path, mode):
    settings = QUICK | {"attack.name": "nan", "privacy.mode": mode, "privacy.epsilon": 4}
    result = simulate(settings, out=tmp_path / "run", backend="inline")
    words, titles = read(result.folder / "report.html")
    traffic = ["Traffic"] * (mode == "local")
    assert titles == [
        "Accuracy",
        "Loss",
        "Privacy spent",
        *traffic,
        "What is not shown",
        "Settings",
    ]
    shown = float(re.search(r"ε at δ = 1e-05 ([\d.]+)", words)[1])
    assert result.summary.epsilon <= shown <= result.summary.epsilon + 0.001
    assert "outside the privacy guarantee" in words
    assert not re.search(r"client-\d|training batches|NOT PRIVATE", words)


def test_seeded_noise_is_called_not_private_even_without_a_summary(stored_run):
    settings = {"privacy.mode": "central", "privacy.epsilon": 4, "privacy.reproducible-noise": True}
    words, _ = read(write_report(stored_run([{"epsilon": 1.0}], None, settings)))
    assert "still going or was killed, after 1 of 50 rounds. NOT PRIVATE" in words


def test_a_failed_run_says_why_and_needs_no_rounds(stored_run):
    words, _ = read(write_report(stored_run([], {"status": "failed", "error": "no such column"})))
    assert "stopped after 0 of 50 rounds (failed): no such column" in words


def test_regression_and_diverged_losses_are_drawn(stored_run):
    losses = [3.0, 1e30, 1.7e308, float("inf"), -1.7e308]
    records = [{"loss": loss, "metrics": {"mae": 1.0}, "drift": 0.0} for loss in losses]
    clients = [{"client": str(loss), "examples": 1, "loss": loss} for loss in losses]
    summary = {"metrics": {"mae": 1.0}, "client_results": clients}
    _, titles = read(write_report(stored_run(records, summary)))
    assert titles[:4] == ["Loss", "mae", "Client drift", "Loss across clients"]


def test_a_huge_run_gives_a_small_page(stored_run):
    records = [
        {"accuracy": number % 97 / 97, "left_out": [{"client": str(number), "reason": str(number)}]}
        for number in range(20_000)
    ]
    holdings = [{"client": str(n), "examples": 1000, "labels": [1] * 1000} for n in range(50)]
    summary = {
        "client_results": [{"client": str(n), "examples": 1, "accuracy": 1} for n in range(10_000)],
        "census": {"classes": [f"class {n}" for n in range(1000)], "holdings": holdings},
    }
    assert write_report(stored_run(records, summary)).stat().st_size < 250_000


def test_thinning_a_curve_keeps_its_ends_and_spikes():
    values = {31_337: 9.0, 77_777: -9.0}
    kept = dict(charts._thinned([(at, values.get(at, 0.0)) for at in range(1, 100_001)]))
    assert len(kept) <= 502
    assert kept.items() >= {1: 0.0, 100_000: 0.0, **values}.items()


def test_the_command_rebuilds_the_same_page_without_torch(stored_run):
    folder = stored_run([{"accuracy": 0.5}], {"accuracy": 0.5})
    expected = write_report(folder).read_bytes()
    (folder / "report.html").unlink()
    command = [sys.executable, "-X", "importtime", FL_APP, "report", folder]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert Path(done.stdout.strip()).read_bytes() == expected
    assert "matplotlib" in done.stderr
    assert "torch" not in done.stderr


def test_the_command_refuses_a_folder_that_holds_no_run(tmp_path):
    done = subprocess.run([FL_APP, "report", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "not a run folder" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_task_with_its_own_model_is_not_said_to_train_ours(stored_run):
    words, _ = read(write_report(stored_run([{}], {}, {"task.name": "/mine/task.py:Mine"})))
    assert "trained the task's own model on task.py:Mine" in words
