"""How reading a table grows with its size: time and memory to draft a schema and encode the rows.

    python benchmarks/tables.py [--rows N]

Each size runs in a process of its own. Imports count towards neither figure.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl


def table(rows):
    """Twenty columns: measurements with gaps, counts, categories, a site and a label."""
    random = np.random.default_rng(0)
    columns = {f"measure {n}": random.normal(100, 30, rows).round(2) for n in range(10)}
    for values in columns.values():
        values[random.random(rows) < 0.05] = np.nan
    columns |= {f"count {n}": random.poisson(20, rows) for n in range(4)}
    columns |= {f"kind {n}": random.choice(["red", "green", "blue"], rows) for n in range(4)}
    columns |= {"site": random.integers(50, size=rows), "label": random.choice(["a", "b"], rows)}
    return pl.DataFrame(columns, nan_to_null=True)


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(file):
    from fl_app.config import load_config
    from fl_app.tables.task import TableTask

    settings = {"name": "table", "data": str(file), "label": "label", "site": "site"}
    task = TableTask(load_config({f"task.{key}": value for key, value in settings.items()}))
    before, start = megabytes("VmRSS"), time.perf_counter()
    task.load()
    return time.perf_counter() - start, megabytes("VmHWM") - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "parquet"):
            costs = []
            for count in (rows, 10 * rows):
                file = Path(folder, f"{count}.{kind}")
                getattr(table(count), f"write_{kind}")(file)
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    costs.append(pool.apply(measure, [file]))
                size, (seconds, memory) = file.stat().st_size / 2**20, costs[-1]
                print(f"{kind:8}{count:>12,} rows{size:6.0f} MB{seconds:7.2f} s{memory:6.0f} MB")
            time_ratio, memory_ratio = np.divide(costs[1], costs[0])
            print(
                f"{kind:8}10× the rows: {time_ratio:.1f}× the time, {memory_ratio:.1f}× the memory"
            )


if __name__ == "__main__":
    main()
