import subprocess

import psutil

from tests.deploy.harness import COMMAND, alive, summary, until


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
