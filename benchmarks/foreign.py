"""One plain Flower app on Flower's simulation runtime and on `flower-simulation --app`.

    python benchmarks/foreign.py [--data FOLDER] [--rounds N]

Both get one CPU a client and the same Ray settings. The first two rounds are warm-up.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

APP = Path(__file__).with_name("foreign_app").resolve()
NODES, WARM_UP = 1000, 2


def run_on_flower(run_config):
    # The session must come first: Flower would start a Ray that calls out.
    from simulation.ray_session import ray_session

    os.environ |= {"PYTHONPATH": str(APP), "FLWR_TELEMETRY_ENABLED": "0"}
    sys.path.insert(0, str(APP))
    from flwr.serverapp import ServerApp
    from flwr.simulation import run_simulation

    app, server = importlib.import_module("device_mlp"), ServerApp()

    @server.main()
    def main(grid, context):
        context.run_config = run_config
        app.server(grid, context)

    with ray_session():
        resources = {"client_resources": {"num_cpus": 1, "num_gpus": 0}}
        run_simulation(server, app.client, NODES, backend_config=resources)


def measure(command, result):
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    with np.load(result) as saved:
        return float(np.median(saved["seconds"][WARM_UP:])), saved["weights"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--flower-result", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if result := options.flower_result:
        run_on_flower({"data": options.data, "rounds": options.rounds, "result": result})
        return
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "flower.npz")
        command = [sys.executable, __file__, *sys.argv[1:], "--flower-result", result]
        flower_seconds, flower_weights = measure(command, result)
        result = Path(folder, "ours.npz")
        command = [Path(sys.executable).with_name("flower-simulation"), "--app", APP]
        settings = f"data='{options.data}' rounds={options.rounds} result='{result}'"
        command += ["--num-supernodes", str(NODES), "--run-config", settings]
        seconds, weights = measure(command, result)
    print(f"Flower             {flower_seconds:.3f} s a round")
    print(f"flower-simulation  {seconds:.3f} s a round, {flower_seconds / seconds:.1f}× as fast")
    difference = np.linalg.norm(weights - flower_weights) / np.linalg.norm(flower_weights)
    print(f"The final models differ by {difference:.1e} of their norm")


if __name__ == "__main__":
    main()
