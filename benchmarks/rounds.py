"""Seconds a round on `flower-simulation`, pfl and stock Flower, and from launch to round 1's end.

    python benchmarks/rounds.py [WORKLOAD ...] [--repeats N]

The simulators take turns, and each keeps its best time.
"""

import argparse
import tempfile
from pathlib import Path

import simulators
from workloads import WORKLOADS

ON_FLOWER = ("device-mlp", "device-cnn", "silo-cnn")
FLOWER_ROUNDS = 3


def measure(name, exported, repeats):
    workload, ours, pfl, flower = WORKLOADS[name], [], [], []
    workload.export(exported)
    # A process a core, or one process with a thread a core. The better one is then repeated.
    settings = sorted({simulators.CORES, 1}, reverse=True)
    for _ in range(repeats):
        ours.append(simulators.ours(workload.settings(), 2 * workload.rounds))
        pfl += [(simulators.pfl(exported, workload.rounds, n).round, n) for n in settings]
        settings = [min(pfl)[1]]
        if name in ON_FLOWER:
            flower.append(simulators.flower(exported, FLOWER_ROUNDS))
    seconds, (best, processes) = min(timing.round for timing in ours), min(pfl)
    cells = [name, f"{seconds:.3f}", f"{best:.3f} ({processes})", f"{best / seconds:.2f}×"]
    if not flower:
        return [*cells, "", "", ""]
    stock = min(timing.round for timing in flower)
    launches = [min(timing.first for timing in timings) for timings in (ours, flower)]
    return [*cells, f"{stock:.2f}", f"{stock / seconds:.1f}×", "{:.1f} / {:.1f}".format(*launches)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    simulators.install_pfl()
    print(
        "| Workload | fl-app | pfl (processes) | Ratio | Flower | Ratio | Launch: ours / Flower |"
    )
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.workloads or WORKLOADS:
            cells = measure(name, Path(folder, f"{name}.pt"), options.repeats)
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
