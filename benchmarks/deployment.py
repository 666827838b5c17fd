"""Deployment beside stock Flower: real processes and TLS, on loopback.

PYTHONPATH=. python benchmarks/deployment.py [speed] [memory] [large]
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from deploy.local import free_address
from tests.deploy.harness import Deployment, records, until

APP = Path(__file__).with_name("deployment-app")
DEVICES = 3
IDLE_SECONDS = 30


def seconds_a_round(log: Path, rounds: int, each: Callable[[], object] = lambda: None) -> float:
    """The mean time between the lines of a log, from the end of the first round to the last."""
    seen: list[tuple[int, float]] = []
    deadline = time.monotonic() + 600
    while not seen or seen[-1][0] < rounds:
        assert time.monotonic() < deadline, f"{log} stopped growing"
        lines = log.read_bytes().count(b"\n") if log.exists() else 0
        if lines > (seen[-1][0] if seen else 0):
            seen.append((lines, time.perf_counter()))
            each()
        time.sleep(0.02)
    return (seen[-1][1] - seen[0][1]) / (rounds - seen[0][0])


def peak(process: psutil.Process) -> float:
    """The most memory that a process has held, in MB."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


@contextmanager
def ours(devices: int) -> Iterator[Deployment]:
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder)) as deployment:
        deployment.start_rehearsal(devices)
        yield deployment


def our_rounds(deployment: Deployment, megabytes: int, rounds: int) -> tuple[float, str]:
    """Seconds a round, checkpoint included, and each process's peak memory."""
    peaks: dict[str, float] = {}

    def measure() -> None:
        for name, kinds in (("server", "SuperLink ServerApp"), ("d0", "agent worker")):
            pair = psutil.Process(deployment.processes[name].pid), deployment.child(name)
            peaks.update(zip(kinds.split(), map(peak, pair), strict=True))

    out = deployment.train(
        f"task.name={APP}/ours.py:Of{megabytes} num-server-rounds={rounds} fraction-evaluate=0 "
        "quorum=1",
        "--detach",
    )
    seconds = seconds_a_round(out / "metrics.jsonl", rounds, measure if megabytes else lambda: None)
    assert until(deployment.job.outcome).state == "finished"
    assert {record["voters"] for record in records(out)} == {len(deployment.home.active())}
    return seconds, ", ".join(f"{name} {size:,.0f} MB" for name, size in peaks.items())


def idle_share(deployment: Deployment) -> float:
    """The share of a core that one device's processes use between runs."""
    family = psutil.Process(deployment.processes["d0"].pid), deployment.child("d0")

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in family)

    before = used()
    time.sleep(IDLE_SECONDS)
    return (used() - before) / IDLE_SECONDS


@contextmanager
def stock() -> Iterator[Callable[[int, bool], float]]:
    """A stock SuperLink and SuperNodes with TLS. They are spared node authentication."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        deployment = Deployment(folder)
        home, address = deployment.home, deployment.home.server
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "FLWR_HOME": name,
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
        }
        (folder / "config.toml").write_text(
            f'[superlink]\ndefault = "a"\n[superlink.a]\naddress = "{address}"\n'
            f'root-certificates = "{home.authority_certificate}"\n'
        )

        def timed(megabytes: int, eager: bool) -> float:
            log, rounds = folder / f"{megabytes}-{eager}", 4
            settings = f'megabytes={megabytes} eager={str(eager).lower()} log="{log}"'
            command = ["flwr", "run", str(APP), "-c", f"{settings} rounds={rounds}"]
            subprocess.run(
                command, env=os.environ | environment, check=True, stdout=subprocess.PIPE
            )
            return seconds_a_round(log, rounds)

        link = (
            f"flower-superlink --host 127.0.0.1 --port {address.port} --ssl-ca-certfile "
            f"{home.authority_certificate} --ssl-certfile {home.server_pem} --ssl-keyfile "
            f"{home.server_pem} --disable-runtime-dependency-installation"
        )
        try:
            deployment.start("link", link.split(), **environment)
            process = psutil.Process(deployment.processes["link"].pid)
            until(lambda: any(s.laddr[1] == address.port for s in process.net_connections()))
            for index in range(DEVICES):
                node = (
                    f"flower-supernode --superlink {address} --port {free_address().port} "
                    f"--root-certificates {home.authority_certificate}"
                )
                deployment.start(f"node-{index}", node.split(), **environment)
            yield timed
        finally:
            for started in deployment.processes.values():
                for process in [*psutil.Process(started.pid).children(recursive=True), started]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                started.wait()


def speed() -> None:
    with ours(DEVICES) as deployment:
        fast = {size: our_rounds(deployment, size, n)[0] for size, n in ((0, 100), (45, 6))}
    with stock() as timed:
        for size, seconds in fast.items():
            plain, eager = timed(size, False), timed(size, True)
            print(
                f"{size} MB, {DEVICES} devices: ours {seconds:.3f} s a round; stock {plain:.2f} s "
                f"({plain / seconds:.1f}x), or {eager:.2f} s polling eagerly "
                f"({eager / seconds:.1f}x)"
            )


def memory() -> None:
    for devices in (4, 12):
        with ours(devices) as deployment:
            print(f"45 MB, {devices} devices, peaks: {our_rounds(deployment, 45, 5)[1]}")
            if devices == 4:
                print(f"an idle device uses {idle_share(deployment):.2%} of a core")


def large() -> None:
    with ours(1) as deployment:
        seconds, peaks = our_rounds(deployment, 600, 2)
        print(f"600 MB, 1 device: {seconds:.1f} s a round; peaks: {peaks}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, memory, large)}
    for wanted in sys.argv[1:] or parts:
        parts[wanted]()
