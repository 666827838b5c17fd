"""Round time and memory as the population, the cohort and the number of rounds grow.

    python benchmarks/scale.py

Memory is the proportional set size of the command and all of Ray's processes.
"""

import contextlib

import psutil
import simulators
from workloads import Workload

SIZES = [(10_000, 1000, 8), (1_000_000, 1000, 8), (1_000_000, 10_000, 2)]
"""Clients, cohort and timed rounds."""
LONG, WINDOW = 2000, 200


def megabytes(process):
    total, root = 0, psutil.Process(process.pid)
    for member in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += member.memory_full_info().pss
    return total / 1e6


def measure(clients, cohort, rounds, moments):
    """The timing, and the memory after each of the rounds in `moments`."""
    memory = []

    def watch(process, done):
        if len(memory) < len(moments) and done >= moments[len(memory)]:
            memory.append(megabytes(process))

    settings = Workload("mlp", clients, cohort, 10, rounds, examples=60).settings()
    return simulators.ours(settings, rounds, watch=watch), memory


def main():
    print("| Clients | Cohort | Rounds | Seconds a round | MB |")
    print("|---" * 5 + "|")
    for clients, cohort, rounds in SIZES:
        last = simulators.WARM_UP + rounds
        timing, (memory,) = measure(clients, cohort, rounds, [last])
        span = f"{simulators.WARM_UP + 1}-{last}"
        print(f"| {clients:,} | {cohort:,} | {span} | {timing.round:.3f} | {memory:,.0f} |")
    moments = [2 * WINDOW, LONG]
    timing, memory = measure(1_000_000, 20, LONG + WINDOW // 4, moments)
    for last, held in zip(moments, memory, strict=True):
        seconds = (timing.ends[last - 1] - timing.ends[last - 1 - WINDOW]) / WINDOW
        print(f"| 1,000,000 | 20 | {last - WINDOW + 1:,}-{last:,} | {seconds:.4f} | {held:,.0f} |")


if __name__ == "__main__":
    main()
