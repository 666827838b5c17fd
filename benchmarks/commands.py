"""Whole commands from launch to exit, on small and large inputs: `python benchmarks/commands.py`.

Later rows use the run folders of earlier ones.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import table

ROWS = 1_000_000
TABLE = "task.name=table task.label=label task.site=site train.batch-size=256 num-server-rounds=5"
LONG = "num-supernodes=1000 task.examples-per-client=20 fraction-train=0.02 num-server-rounds=2000"
COMMANDS = {
    "help": "flower-simulation --help",
    "the demo": "flower-simulation --out demo",
    "the demo, inline": "flower-simulation --backend inline",
    "the demo through `simulate`": "python -c 'import simulation; simulation.simulate()'",
    "its report again": "fl-app report demo",
    "2,000 evaluated rounds of 20 among 1,000 clients": (
        f"flower-simulation --run-config '{LONG}' --out long"
    ),
    "their report again": "fl-app report long",
    "a comparison of 27 runs on digits": (
        "flower-simulation compare --vary strategy.name=fedavg,trimmed-mean,multi-krum "
        "--vary attack.name=none,sign-flip,alie --seeds 3"
    ),
    "noise for ε = 4 in 200 rounds": "fl-app privacy --epsilon 4 --sample-rate 0.1 --rounds 200",
    "the same in 100,000 rounds": "fl-app privacy --epsilon 4 --sample-rate 0.001 --rounds 100000",
    "5 rounds on a CSV file of 1,000 rows and 50 sites": (
        f"flower-simulation --run-config '{TABLE} task.data=small.csv'"
    ),
    f"the same on {ROWS:,} rows": (
        f"flower-simulation --run-config '{TABLE} task.data=large.csv' --out table"
    ),
    "predictions for 1,000 rows": "fl-app predict table small.csv --out few.csv",
    f"predictions for {ROWS:,} rows": "fl-app predict table large.csv --out many.csv",
}


def main():
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    print("| Command | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        table(1000).write_csv(Path(folder, "small.csv"))
        table(ROWS).write_csv(Path(folder, "large.csv"))
        for name, command in COMMANDS.items():
            started = time.perf_counter()
            done = subprocess.run(
                shlex.split(command), cwd=folder, env=environment, capture_output=True, text=True
            )
            if done.returncode:
                sys.exit(done.stdout + done.stderr)
            print(f"| {name} | {time.perf_counter() - started:.1f} |", flush=True)


if __name__ == "__main__":
    main()
