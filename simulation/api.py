"""Running a simulation from a script or a notebook."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from shlex import quote
from typing import Any

import safetensors.torch
import torch
from torch import nn

from fl_app.census import take_census
from fl_app.composition import build_rule
from fl_app.config import RunConfig, Settings, anchored, load_config, read_settings, to_settings
from fl_app.config.sources import flatten
from fl_app.errors import ConfigError
from fl_app.records import RoundRecord, Summary
from fl_app.rounds import run_rounds
from fl_app.run_folder import CLIENTS, MODEL, RunFolder, read_records
from fl_app.tasks.catalogue import build_model, build_task
from fl_app.tasks.task import Task
from fl_app.training.jobs import training_device
from fl_app.training.seeding import globals_kept
from simulation.allocator import keep_freed_memory
from simulation.backends import Backend, Inline, open_backend
from simulation.patience import blamed
from simulation.virtual import VirtualFederation

log = logging.getLogger(__name__)

OnRound = Callable[[RoundRecord], None]


@dataclass(frozen=True)
class Result:
    """A finished simulation."""

    folder: Path
    summary: Summary
    task: Task

    @cached_property
    def history(self) -> list[RoundRecord]:
        """A record for each round."""
        return list(read_records(self.folder))

    @cached_property
    def model(self) -> nn.Module:
        """The trained model, on the CPU and in evaluation mode."""
        model = build_model(self.task)
        model.load_state_dict(safetensors.torch.load_file(self.folder / MODEL))
        return model.eval()


def simulate(
    settings: Mapping[str, Any] | RunConfig | str | PathLike[str] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    resume: str | PathLike[str] | None = None,
    backend: str | Backend | None = None,
    backend_config: Mapping[str, Any] | None = None,
    on_round: OnRound | None = None,
    report: bool = True,
) -> Result:
    """Run one simulation, as `flower-simulation` does.

    Args:
        settings: run-config keys, dotted or nested; or `key=value` text; or a TOML file.
        out: the run folder to make. By default, a new one under `runs`.
        resume: the folder of a run to carry on.
        backend: `ray`, `inline`, or one that `open_backend` has opened for several runs.
        on_round: called with each round's record.
        report: whether to write `report.html`.

    Raises:
        UserError: with one line on what to mend.
    """
    if out is not None and resume is not None:
        raise ConfigError("out and resume exclude each other: a run carries on in its own folder")
    given = _settings(settings)
    with ExitStack() as stack:
        stack.enter_context(globals_kept())
        folder = stack.enter_context(RunFolder.resume(Path(resume), given)) if resume else None
        config = folder.config if folder else anchored(load_config(given), Path.cwd())
        workers = stack.enter_context(_opened(backend, backend_config))  # They start meanwhile.
        task, device = _loaded_task(config), training_device(config.train).type
        if folder is None:  # Only now, so that a mistake leaves no folder behind.
            folder = stack.enter_context(RunFolder.create(Path(out) if out else None, config))
        stack.enter_context(_resumable(folder.path))
        stack.enter_context(_one_thread())
        keep_freed_memory()
        workers.prepare(task, folder.path / CLIENTS)
        federation = VirtualFederation(task, workers)
        summary = run_rounds(
            task,
            federation,
            folder,
            on_round,
            device=device if isinstance(workers, Inline) else "cpu",
            census=None if config.private else take_census(task),
            report=report,
        )
    return Result(folder.path, summary, task)


def _settings(given: Mapping[str, Any] | RunConfig | str | PathLike[str] | None) -> Settings:
    if isinstance(given, RunConfig):
        return to_settings(given)
    if isinstance(given, str | PathLike):
        return read_settings([fspath(given)])
    return flatten(given or {})


def _loaded_task(config: RunConfig) -> Task:
    """The task with its data read, and with a model and rule that are known to build."""
    with blamed("loading the task"):
        task = build_task(config)
        task.load()
        build_model(task)
        build_rule(config)
        if not task.clients():
            raise ConfigError(f"task.name = {config.task.name}: it has no clients")
    return task


@contextmanager
def _resumable(folder: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.warning("Interrupted. Carry on with: flower-simulation --resume %s", quote(str(folder)))
        raise


@contextmanager
def _one_thread() -> Iterator[None]:
    """More would fight the workers for the cores, and change the bits of sums."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _opened(
    backend: str | Backend | None, backend_config: Mapping[str, Any] | None
) -> AbstractContextManager[Backend]:
    if backend is None or isinstance(backend, str):
        return open_backend(backend, backend_config)
    return nullcontext(backend)
