"""A deployment of real processes, driven through the command line as an operator would."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from deploy.address import Address
from deploy.home import Home
from deploy.jobs import Job
from deploy.local import free_address
from deploy.status import status_of
from fl_app.config import read_settings

PACED = f"task.name={Path(__file__).parent}/project/paced.py:Paced"
COMMAND = [sys.executable, "-P", "-m", "deploy"]


def until(condition, seconds=120):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value


def records(folder):
    text = (folder / "metrics.jsonl").read_text()
    return [json.loads(line) for line in text.split("\n")[:-1]]


def distance(folder, other):
    """The largest difference between two runs' models."""
    ours, theirs = (load_file(path / "model.safetensors") for path in (folder, other))
    assert ours.keys() == theirs.keys()
    return max(abs(ours[name] - theirs[name]).max() for name in ours)


def simulated(settings, out, clients=3):
    """The run folder of a simulation with the same settings."""
    from simulation import simulate

    settings = read_settings([f"num-supernodes={clients} {settings}"])
    return simulate(settings, out=out, backend="inline").folder


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


class Deployment:
    """`hosts` gives the network namespace of each process that has one, by name."""

    def __init__(self, folder, address: Address | None = None, hosts=None):
        self.folder, self.hosts, self.processes = folder, hosts or {}, {}
        self.home = Home.create(folder / "deployment", address or free_address())
        self._runs = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def kit(self, name):
        return self.folder / f"{name}.kit"

    def enroll(self, name, partition=None):
        self.home.enroll(name, self.kit(name), partition)
        return self.kit(name)

    def command(self, *arguments, host=None):
        return subprocess.run(
            [*self._on(host), *COMMAND, *map(str, arguments)],
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=900,
        )

    def start(self, name, command, **environment):
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(
                [*self._on(name), *map(str, command)],
                cwd=self.folder,
                env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
                stdout=log,
                stderr=log,
            )

    def start_server(self):
        self.start("server", [*COMMAND, "server"])
        until(lambda: status_of(self.home).running)

    def start_device(self, name, *options, **environment):
        self.start(name, [*COMMAND, "device", self.kit(name), *options], **environment)

    def start_rehearsal(self, count):
        """A server, and devices `d0`, `d1`... that play the first simulated clients."""
        for index in range(count):
            self.enroll(f"d{index}", index)
            self.start_device(f"d{index}")
        self.start_server()

    def kill(self, name):
        """`kill -9` a process, and see that its children follow it."""
        process = self.processes.pop(name)
        family = psutil.Process(process.pid).children(True) if process.poll() is None else []
        process.kill()
        process.wait()
        until(lambda: not any(map(alive, family)), 60)

    def child(self, name):
        """A device's worker, or the server's ServerApp."""
        parent = psutil.Process(self.processes[name].pid)
        return until(lambda: list(filter(alive, parent.children())))[0]

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def device(self, name):
        return next(d for d in status_of(self.home).devices if d.name == name)

    def submit(self, settings, *options):
        """The finished command, and the run folder."""
        self._runs += 1
        out = self.folder / f"run-{self._runs}"
        return self.command("submit", "--run-config", settings, "--out", out, *options), out

    def train(self, settings, *options):
        done, out = self.submit(settings, *options)
        assert done.returncode == 0, done.stderr + self.log("server")
        return out

    @property
    def job(self):
        return Job.find(self.home, None)

    def advance(self, rounds=1, seconds=120):
        """Wait until the run has finished so many more rounds."""
        target = self.job.progress().round + rounds
        until(lambda: self.job.progress().round >= target or self.job.outcome(), seconds)
        assert self.job.progress().round >= target, self.job.outcome()

    def _on(self, name):
        return ["ip", "netns", "exec", self.hosts[name]] if name in self.hosts else []


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
