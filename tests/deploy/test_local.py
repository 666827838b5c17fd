import signal
import subprocess

import psutil
import pytest

from tests.deploy.harness import COMMAND, alive, records, summary, until


def test_local_trains_and_leaves_only_the_run_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    (tmp_path / "deploy.py").write_text("raise SystemExit('the wrong deploy')")
    settings = "num-server-rounds=2 train.batch-size=50"
    command = [*COMMAND, "local", "--devices", "1", "--run-config", settings, "--out", "run"]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as local:
        family = until(lambda: len(found := local.children(recursive=True)) >= 4 and found)
        assert "Traceback" not in local.stderr.read()
    assert local.returncode == 0
    assert summary(tmp_path / "run")["rounds"] == 2
    assert not any(map(alive, family))
    assert not list(scratch.glob("fl-deploy-*"))


@pytest.mark.slow
def test_ctrl_c_keeps_the_finished_rounds_and_leaves_no_process(tmp_path):
    settings, out = "num-server-rounds=100000", tmp_path / "run"
    with psutil.Popen([*COMMAND, "local", "--devices", "1", "-c", settings, "--out", out]) as local:
        until(lambda: (out / "metrics.jsonl").exists() and len(records(out)) > 1)
        family = local.children(recursive=True)
        local.send_signal(signal.SIGINT)
    assert local.returncode != 0
    assert (summary(out)["status"], summary(out)["rounds"]) == ("interrupted", len(records(out)))
    assert not any(map(alive, family))
