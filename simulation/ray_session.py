"""Starting Ray so that it contacts nothing, listens on loopback only and leaves nothing behind.

Import Ray through this module: some of its settings are read when it is imported.
"""

import os

# Without this, a local Ray binds to the machine's outward address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray

__all__ = ["ray", "ray_session", "restore_home"]

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
}
_WORKER = {
    # A second thread in a worker only fights the other workers for the cores.
    "OMP_NUM_THREADS": "1",
    # Keep glibc from handing freed tensors back to the kernel, to fault them in again next step.
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "MALLOC_MMAP_THRESHOLD_": str(1 << 25),
}


@contextlib.contextmanager
def ray_session(init_args: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Run a block with Ray up: a private local one, or the cluster at `init_args["address"]`.

    Inside another session, or a Ray that the caller started, it changes nothing. A worker of a
    local Ray must call `restore_home` before it runs users' code.
    """
    if ray.is_initialized():
        yield
        return
    arguments = {"address": "local", "logging_level": logging.ERROR, **(init_args or {})}
    arguments["include_dashboard"] = False
    before = set(psutil.Process().children())
    daemons: set[psutil.Process] = set()
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home:
        # Even with usage statistics off, Ray asks cloud metadata addresses which cloud it is on,
        # unless it finds this file in its home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        if arguments["address"] == "local":
            arguments.setdefault("_temp_dir", home)
        homes = {"HOME": home, "FL_APP_REAL_HOME": str(Path.home())}
        try:
            # Ray puts the current folder first on its workers' path, where a user's
            # `simulation.py` would hide our package.
            with _environment(_QUIET | _WORKER | homes), contextlib.chdir(home):
                try:
                    ray.init(**arguments)
                finally:
                    daemons = set(psutil.Process().children()) - before
            yield
        finally:
            _stop(daemons)


def restore_home() -> None:
    """Give a worker the user's home folder back."""
    if home := os.environ.get("FL_APP_REAL_HOME"):
        os.environ["HOME"] = home


def _stop(daemons: set[psutil.Process]) -> None:
    started = list(daemons)
    for daemon in daemons:
        with contextlib.suppress(psutil.NoSuchProcess):
            started += daemon.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for process in started:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
