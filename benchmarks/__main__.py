"""Every table of docs/benchmarks.md: `python benchmarks`."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent.resolve()
SCRIPTS = (
    "rounds",
    "features",
    "scale",
    "aggregation",
    "record",
    "tables",
    "commands",
    "foreign",
    "deployment",
)


def main():
    environment, failed = os.environ | {"PYTHONPATH": str(HERE.parent)}, []
    for script in SCRIPTS:
        print(f"\n## {script}\n", flush=True)
        if subprocess.run([sys.executable, HERE / f"{script}.py"], env=environment).returncode:
            failed.append(script)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
