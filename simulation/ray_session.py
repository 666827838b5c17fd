"""Starting Ray so that it contacts nothing, listens on loopback only and leaves nothing behind.

Import Ray through this module: some of its settings are read when it is imported.
"""

import os

# Without this, a local Ray binds to the machine's outward address.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import contextlib
import logging
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from fl_app.errors import ConfigError, UserError, describe
from simulation import ray_lean
from simulation.allocator import ENVIRONMENT

__all__ = ["capacity", "ray", "ray_session", "restore_home"]

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
}
_WORKER = {
    # At Ray's default of 15, any other job on the machine leaves the workers a few percent of it.
    "RAY_worker_niceness": "0",
    # A second thread in a worker only fights the other workers for the cores.
    "OMP_NUM_THREADS": "1",
    **ENVIRONMENT,
}


@contextlib.contextmanager
def ray_session(init_args: Mapping[str, Any] | None = None, *, lean: bool = True) -> Iterator[None]:
    """Run a block with Ray up: a private local one, or the cluster at `init_args["address"]`.

    Inside another session, or a Ray that the caller started, it changes nothing. A worker of a
    local Ray must call `restore_home` before it runs users' code. Unless it is `lean`, a local Ray
    starts all of its usual processes.
    """
    if ray.is_initialized():
        yield
        return
    arguments = {"logging_level": logging.ERROR, **(init_args or {}), "include_dashboard": False}
    arguments["address"] = arguments.get("address") or "local"
    before = set(psutil.Process().children())
    daemons: set[psutil.Process] = set()
    with (
        tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as home,
        _private() if arguments["address"] == "local" else contextlib.nullcontext(),
    ):
        # Even with usage statistics off, Ray asks cloud metadata addresses which cloud it is on,
        # unless it finds this file in its home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, ".ray").symlink_to(Path.home() / ".ray")  # A cluster's token may be there.
        if arguments["address"] == "local":
            arguments.setdefault("_temp_dir", home)
        homes = {"HOME": home, "FL_APP_REAL_HOME": str(Path.home())}
        try:
            # Ray puts the current folder first on its workers' path, where a user's
            # `simulation.py` would hide our package.
            with _environment(_QUIET | _WORKER | homes), contextlib.chdir(home):
                try:
                    _init(arguments, lean)
                finally:
                    daemons = set(psutil.Process().children()) - before
            yield
        finally:
            _stop(daemons)


def capacity(cpus: float, gpus: float) -> int:
    """How many workers of this size the nodes hold. It is at least one."""
    needs = {kind: need for kind, need in (("CPU", cpus), ("GPU", gpus)) if need}
    count = sum(
        min(int(node["Resources"].get(kind, 0) / need + 1e-9) for kind, need in needs.items())
        for node in ray.nodes()
        if node["Alive"]
    )
    if not count:
        total = ray.cluster_resources()
        raise ConfigError(
            f"client_resources asks for {cpus:g} CPUs and {gpus:g} GPUs a client, and Ray has "
            f"{total.get('CPU', 0):g} and {total.get('GPU', 0):g}; ask for less"
        )
    return count


def restore_home() -> None:
    """Give a worker the user's home folder back."""
    if home := os.environ.get("FL_APP_REAL_HOME"):
        os.environ["HOME"] = home


def _init(arguments: Mapping[str, Any], lean: bool) -> None:
    ending = signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.ExitStack() as stack:
            if arguments["address"] == "local":
                stack.enter_context(_ctrl_c_held())
            if lean and arguments["address"] == "local":
                stack.enter_context(_environment(ray_lean.ENVIRONMENT))
                stack.enter_context(ray_lean.trimmed())
            ray.init(**arguments)
    except ConnectionError as error:
        raise UserError(f"no Ray cluster answers at {arguments['address']}: {error}") from None
    except (TypeError, ValueError, RuntimeError, AssertionError, ray.exceptions.RayError) as error:
        raise ConfigError(f"Ray did not start with these init_args: {describe(error)}") from None
    finally:
        if callable(ending) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, ending)  # Ray puts its own in place of the caller's.


@contextlib.contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """Keep a first Ctrl-C for the block's end: a half-started Ray crashes when it is shut down."""
    usual = signal.getsignal(signal.SIGINT)
    if not callable(usual) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, usual))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, usual) is usual:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def _private() -> Iterator[None]:
    """Make a local Ray ask for a token: every user of this machine can reach its ports."""

    def reread() -> None:
        AuthenticationTokenLoader.instance().reset_cache()
        Config.initialize("")

    try:
        with _environment({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}):
            reread()
            yield
    finally:
        reread()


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
