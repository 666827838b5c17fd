"""`flwr run .`, on a stock SuperLink and Flower's own simulation."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from deploy.local import free_address
from tests.deploy.harness import distance, simulated, summary, until

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_flwr_run_trains_the_simulations_model(tmp_path):
    # With these, Flower's Ray asks no cloud metadata address and stays on loopback.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "FLWR_HOME": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    address = free_address()
    (tmp_path / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n[superlink.test]\naddress = "{address}"\ninsecure = true\n'
    )
    command = f"flower-superlink --insecure --simulation --host 127.0.0.1 --port {address.port}"
    link = psutil.Popen(command.split(), cwd=tmp_path, env=environment)

    def listening():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/health", trust_env=False).is_success

    settings = "num-server-rounds=3 train.batch-size=50"
    try:
        until(listening)
        command = ["flwr", "run", ".", "--stream", "--run-config", settings]
        subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=300)
    finally:
        for process in [*link.children(recursive=True), link]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        link.wait()
    (out,) = (tmp_path / "runs").iterdir()
    assert summary(out)["status"] == "finished"
    assert distance(out, simulated(settings, tmp_path / "simulated", 2)) < 1e-5
