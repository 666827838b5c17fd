"""Where a comparison's runs go, on one start of the back end."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fl_app.config import RunConfig
from fl_app.errors import describe
from fl_app.run_folder import CONFIG
from simulation.api import simulate
from simulation.backends import Backend, open_backend


def outcomes(
    folder: Path,
    configs: Mapping[str, RunConfig],
    backend: str | None,
    backend_config: Mapping[str, Any],
) -> Iterator[tuple[str, str | None]]:
    """Each run's name and its failure, if any, as it ends."""
    with open_backend(backend, backend_config) as workers:
        for name, config in configs.items():
            yield name, attempt(folder / name, config, workers)


def attempt(path: Path, config: RunConfig, backend: Backend | str) -> str | None:
    """Start or resume one run, and return why it failed, if it did."""
    try:
        if (path / CONFIG).exists():
            simulate(resume=path, backend=backend, report=False)
        else:
            simulate(config, out=path, backend=backend, report=False)
    except (Exception, SystemExit) as error:
        return describe(error)
    return None
