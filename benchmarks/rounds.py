"""Seconds a round on `flower-simulation`, pfl and stock Flower, and from launch to round 1's end.

    python benchmarks/rounds.py [WORKLOAD ...] [--repeats N]

The simulators take turns, and each keeps its best time.
"""

import argparse
import tempfile
from pathlib import Path

import arithmetic
import simulators
from workloads import WORKLOADS

ON_FLOWER = ("device-mlp", "device-cnn", "silo-cnn")
FLOWER_ROUNDS = 3


def measure(name, exported, repeats):
    """Print a workload's row against pfl, and return its row against Flower, if it has one."""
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
    seconds, best = min(timing.round for timing in ours), min(pfl)[0]
    floor = arithmetic.floor(exported)
    print(
        f"| {name} | {workload.clients:,}, {workload.cohort}, {workload.batch} | {seconds:.3f} "
        f"| {best:.3f} ({min(pfl)[1]}) | {best / seconds:.2f} | {workload.target} "
        f"| {floor:.3f} | {seconds / floor:.1f} |",
        flush=True,
    )
    if not flower:
        return None
    stock = min(timing.round for timing in flower)
    mine, theirs = (min(timing.first for timing in timings) for timings in (ours, flower))
    return (
        f"| {name} | {stock:.2f} | {stock / seconds:.1f} | {mine:.1f} | {theirs:.1f} "
        f"| {mine / theirs:.2f} |"
    )


def heading(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    simulators.install_pfl()
    print(f"One core: {arithmetic.core_flops() / 1e9:.0f} GFLOP/s")
    heading(
        *("Workload", "Clients, a round, batch", "fl-app, s", "pfl, s (processes)", "Ratio"),
        *("Target", "Floor, s", "Ours over the floor"),
    )
    with tempfile.TemporaryDirectory() as folder:
        names = options.workloads or WORKLOADS
        rows = [measure(name, Path(folder, f"{name}.pt"), options.repeats) for name in names]
    if any(rows):
        heading(
            *("Workload", "Flower, s a round", "Ratio"),
            *("Launch to the end of round 1: fl-app, s", "Flower, s", "Share"),
        )
        print(*filter(None, rows), sep="\n")


if __name__ == "__main__":
    main()
