"""Launching each simulator on a workload, and timing its rounds from outside."""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from simulation import allocator

HERE = Path(__file__).parent.resolve()
PFL = HERE.parent / ".venv-pfl"
WARM_UP = 3
CORES = os.cpu_count()


@dataclass(frozen=True)
class Timing:
    launched: float
    ends: list[float]
    """When each round ended."""

    @property
    def first(self):
        """Seconds from the launch to the end of round 1."""
        return self.ends[0] - self.launched

    @property
    def round(self):
        """The mean after warm-up, so that work done only in some rounds is counted."""
        return (self.ends[-1] - self.ends[WARM_UP - 1]) / (len(self.ends) - WARM_UP)


def ours(settings, rounds, *options, watch=None):
    """Time `flower-simulation` by the lines that appear in its `metrics.jsonl`.

    `watch(process, rounds so far)` is called while it runs.
    """
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        config, run = Path(folder, "config.toml"), Path(folder, "run")
        # One more round, which is not timed: the last is always evaluated.
        config.write_text(tomli_w.dumps({**settings, "num-server-rounds": WARM_UP + rounds + 1}))
        command = [Path(sys.executable).with_name("flower-simulation"), *options]
        command += ["--run-config", config, "--out", run]
        launched, ends, read = time.time(), [], 0
        with subprocess.Popen(command, stdout=output, stderr=output) as process:
            while process.poll() is None:
                time.sleep(0.01)
                if (metrics := run / "metrics.jsonl").exists():
                    with metrics.open("rb") as file:
                        file.seek(read)
                        ends += [time.time()] * file.read().count(b"\n")
                        read = file.tell()
                if watch:
                    watch(process, len(ends))
        if process.returncode:
            output.seek(0)
            sys.exit(output.read())
    return Timing(launched, ends[:-1])


def flower(exported, rounds):
    """Time stock Flower, with a one-thread actor for each core."""
    command = [sys.executable, HERE / "peer_flower.py"]
    return _peer(command, exported, rounds, {"FLWR_TELEMETRY_ENABLED": "0"})


def pfl(exported, rounds, processes):
    """Time pfl, with the cores shared among so many processes."""
    command = [PFL / "bin" / "python"]
    if processes > 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"OMP_NUM_THREADS": str(CORES // processes), "GLOO_SOCKET_IFNAME": loopback}
    settings |= allocator.ENVIRONMENT  # As for our own workers: pfl gains from it too.
    return _peer([*command, HERE / "peer_pfl.py"], exported, rounds, settings)


def install_pfl():
    """Give pfl an environment of its own, with our version of torch: its other pins differ."""
    from importlib.metadata import version

    if not (PFL / "bin" / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", PFL], check=True)
    wanted = ["pfl==0.6.*", f"torch=={version('torch').split('+')[0]}"]
    subprocess.run([PFL / "bin" / "python", "-m", "pip", "install", "-q", *wanted], check=True)


def _peer(command, exported, rounds, environment):
    launched = time.time()
    done = subprocess.run(
        [*command, exported, str(WARM_UP + rounds)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith("round ended")]
    # Not the exit status: Flower goes on when its clients fail, and torch's process group
    # sometimes aborts as pfl exits.
    if re.search("[1-9][0-9]* failures", done.stderr) or len(lines) != WARM_UP + rounds:
        sys.exit(done.stdout + done.stderr)
    return Timing(launched, [float(line.split()[-1]) for line in lines])
