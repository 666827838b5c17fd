"""`flower-simulation` as a user runs it: real processes, on Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest
import safetensors.torch
import torch


class Command:
    """The command in a folder of its own, with a mark that all its descendants inherit."""

    def __init__(self, folder, *arguments, before=()):
        self.mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [*before, "flower-simulation", *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"FL_APP_TEST_MARK": self.mark, "SPT_NOENV": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def finish(self):
        try:
            output = self.process.communicate(timeout=300)[0]
        finally:
            self.process.kill()
        return self.process.returncode, output

    def processes(self):
        found = psutil.process_iter(["environ"])
        return [p for p in found if (p.info["environ"] or {}).get("FL_APP_TEST_MARK") == self.mark]

    def leftovers(self):
        for _ in range(100):
            if not (left := self.processes()):
                break
            time.sleep(0.1)
        return left


def wait_for_a_round(folder, command):
    metrics = folder / "metrics.jsonl"
    while not (metrics.exists() and metrics.stat().st_size):
        assert command.process.poll() is None, command.finish()
        time.sleep(0.05)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_demo_learns_on_loopback_alone_and_leaves_no_process(tmp_path):
    # Our packages' names, in the user's folder, must hide nothing from us or from Ray's workers.
    for name in ("simulation", "strategies", "deploy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect", "-o", "calls"]
    command = Command(tmp_path, before=strace)
    status, output = command.finish()
    assert status == 0, output
    folder = tmp_path / re.search("Run folder: (.*)", output)[1]
    assert json.loads((folder / "summary.json").read_text())["accuracy"] >= 0.93
    assert (folder / "report.html").is_file()
    assert "cohort trainer" in output
    assert not command.leftovers()
    calls = (tmp_path / "calls").read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', calls))
    assert "127.0.0.1" in addresses | {address.removeprefix("::ffff:") for address in addresses}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_ctrl_c_leaves_no_process_and_a_run_that_agrees_with_the_other_trainers(tmp_path, run):
    settings = "num-server-rounds=40 task.model=cnn train.momentum=0.5 train.learning-rate=0.01"
    command = Command(tmp_path, "--run-config", settings, "--out", "run")
    wait_for_a_round(tmp_path / "run", command)
    assert len(command.processes()) > 3
    os.killpg(command.process.pid, signal.SIGINT)
    status, output = command.finish()
    assert status == 130, output
    assert "Traceback" not in output
    assert "--resume run" in output
    assert not command.leftovers()

    rounds = json.loads((tmp_path / "run" / "summary.json").read_text())["rounds"]
    on_ray = safetensors.torch.load_file(tmp_path / "run" / "model.safetensors")
    for trainer in ("cohort", "per-client"):
        inline = run(settings, f"num-server-rounds={rounds} train.trainer={trainer}").model
        torch.testing.assert_close(on_ray, inline.state_dict(), rtol=0, atol=1e-5 * rounds)


def test_a_model_that_kills_its_worker_is_reported(tmp_path, scalar):
    command = Command(tmp_path, "--run-config", scalar("OwnStep", [1], [15]), "--out", "run")
    status, output = command.finish()
    assert status == 1
    assert re.search(r"error: .*worker", output), output
    assert json.loads((tmp_path / "run" / "summary.json").read_text())["status"] == "failed"
    assert not command.leftovers()


def test_a_mistake_found_while_ray_starts_leaves_nothing(tmp_path):
    command = Command(tmp_path, "--run-config", "task.name=fashion-mnist task.data=nowhere")
    status, output = command.finish()
    assert status == 1
    assert re.fullmatch("error: task.data = .*\n", output), output
    assert not command.leftovers()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("processes", [2, 8])
def test_ctrl_c_while_ray_starts_leaves_no_process(tmp_path, processes):
    command = Command(tmp_path, "--backend-config", '{"init_args": {"num_cpus": 2}}')
    while len(command.processes()) < processes:  # The eighth is the second worker.
        assert command.process.poll() is None
    time.sleep(0.1)
    os.killpg(command.process.pid, signal.SIGINT)
    assert command.finish() == (130, "")
    assert not command.leftovers()


def test_a_run_that_learns_nothing_exits_non_zero(tmp_path):
    settings = "attack.empty=1 num-server-rounds=2"
    status, output = Command(tmp_path, "--backend", "inline", "--run-config", settings).finish()
    assert status == 1
    assert "nothing was learned" in output


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "--num-supernodes"),
        (["--run-config", "strategy.trimm=0.1"], 2, "did you mean strategy.trim?"),
        (["--backend-config", "{"], 2, "--backend-config: not JSON"),
        (["--out", "x", "compare"], 2, "after compare"),
    ],
)
def test_help_and_mistakes_import_nothing_heavy(tmp_path, arguments, status, text):
    command = [sys.executable, "-X", "importtime", shutil.which("flower-simulation"), *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status
    assert text in done.stdout + done.stderr
    assert not re.search(r"\| +(torch|ray|flwr|numpy)$", done.stderr, re.MULTILINE)
    assert not list(tmp_path.iterdir())


def test_ray_can_be_started_before_torch_is_imported():
    check = "import sys, simulation.ray_backend; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.slow
def test_kills_on_ray_lose_nothing_and_leave_no_process(tmp_path):
    settings = "num-server-rounds=150 strategy.name=scaffold server.optimizer=adam"
    assert Command(tmp_path, "--run-config", settings, "--out", "whole").finish()[0] == 0
    for kill, start in enumerate([["--out", "run"], ["--resume", "run"], ["--resume", "run"]]):
        command = Command(tmp_path, "--run-config", settings, *start)
        while not command.process.stdout.readline().startswith("round"):
            assert command.process.poll() is None
        time.sleep(0.4 * kill)
        command.process.kill()
        assert not command.leftovers()
        command.finish()
    assert Command(tmp_path, "--resume", "run").finish()[0] == 0
    models = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("run", "whole")]
    assert models[0] == models[1]
