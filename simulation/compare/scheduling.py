"""Where a comparison's runs go, on one start of the back end.

A run's results do not depend on where it ran. Torch and Ray are imported only where needed.
"""

import os
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_app.config import RunConfig
from fl_app.errors import UserError, describe
from fl_app.run_folder import CONFIG
from simulation.backend_config import client_resources

if TYPE_CHECKING:
    from simulation.backends import Backend

Runs = dict[str, RunConfig]
Outcome = tuple[str, str | None]
"""A run's name, and why it failed if it did."""


def outcomes(
    folder: Path, runs: Runs, backend: str | None, backend_config: Mapping[str, Any]
) -> Generator[Outcome, None, None]:
    """Do the runs, and yield each as it ends."""
    cpus = client_resources(backend_config).get("num_cpus", 1)
    init_args = backend_config.get("init_args", {})
    # A cluster's nodes may not share the folder.
    local = backend != "inline" and init_args.get("address") in (None, "local")
    with ExitStack() as stack:
        if runs and local:
            from simulation.ray_session import ray, ray_session

            stack.enter_context(ray_session(init_args))
            machine = ray.cluster_resources()
            if 1 <= machine.get("CPU", 0) // cpus <= len(runs) and not machine.get("GPU"):
                runs = yield from _side_by_side(folder.absolute(), runs, cpus)
        if runs:
            from simulation.backends import open_backend

            workers = stack.enter_context(open_backend(backend, backend_config))
            for name, config in runs.items():
                yield name, _attempt(folder / name, config, workers)


def _side_by_side(folder: Path, runs: Runs, cpus: float) -> Generator[Outcome, None, Runs]:
    """A whole run on each core, so that no core waits for a server's part of a round.

    Returns the runs whose worker died. Each holds its own data, so memory may have run out, and
    they may yet succeed one at a time.
    """
    from simulation.ray_session import ray

    remote = ray.remote(num_cpus=cpus, max_retries=0)(_attempt_on_worker)
    going = {remote.remote(Path.cwd(), folder / name, runs[name]): name for name in runs}
    lost = {}
    while going:
        (reply,), _ = ray.wait(list(going))
        name = going.pop(reply)
        try:
            yield name, ray.get(reply)
        except ray.exceptions.RayError:
            lost[name] = runs[name]
    return lost


def _attempt_on_worker(home: Path, path: Path, config: RunConfig) -> str | None:
    from simulation.ray_session import restore_home

    restore_home()
    os.chdir(home)
    return _attempt(path, config, "inline")


def _attempt(path: Path, config: RunConfig, backend: "Backend | str") -> str | None:
    """Start or resume one run, and return why it failed, if it did."""
    from simulation.api import simulate

    try:
        if (path / CONFIG).exists():
            simulate(resume=path, backend=backend, report=False)
        else:
            simulate(config, out=path, backend=backend, report=False)
    except (Exception, SystemExit) as error:
        return _without_data(error) if config.private else describe(error)
    return None


def _without_data(error: BaseException) -> str:
    """Why a private run failed. It goes into the report, so it must not quote an example."""
    cause = error.__cause__ or error
    if isinstance(cause, UserError | OSError):
        return getattr(cause, "public", None) or describe(cause)
    name = type(cause).__name__
    return f"{name}, whose text may quote private data; run these settings alone to see it"
