"""The folder of one run: creating it, holding it against other runs, and reading it."""

import fcntl
import itertools
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from fl_app.config import RunConfig, Scalar, anchored, load_config, to_settings, to_toml, updated
from fl_app.config.sources import read_file
from fl_app.errors import ConfigError, UserError
from fl_app.records import RoundRecord, Summary
from fl_app.storage import PARTIAL, whole_lines, write_whole

CONFIG = "config.toml"
METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
LEDGER = "privacy.jsonl"
CLIENTS = "clients"
"""The state that simulated clients keep between rounds."""
_FREE_ON_RESUME = {"round-timeout", "wait-timeout", "tensorboard"}


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, which no other process can open for writing meanwhile."""

    path: Path
    config: RunConfig

    @classmethod
    @contextmanager
    def create(cls, path: Path | None, config: RunConfig) -> Iterator["RunFolder"]:
        """A folder for a new run, by default under `runs`. An existing run is never overwritten."""
        path = path or new_folder(Path("runs"))
        path.mkdir(parents=True, exist_ok=True)
        with held(path):
            if any(not file.name.endswith(PARTIAL) for file in path.iterdir()):
                raise UserError(f"{path} is not empty; choose another folder, or resume its run")
            write_whole(path / CONFIG, to_toml(config))
            yield cls(path, config)

    @classmethod
    @contextmanager
    def resume(
        cls, path: Path, settings: Mapping[str, Scalar] | None = None
    ) -> Iterator["RunFolder"]:
        """The folder of an earlier run. Any `settings` must be its own, or else time limits."""
        config = read_config(path)
        if settings:
            stored, given = to_settings(config), anchored(updated(config, settings), Path.cwd())
            wanted = {key: to_settings(given)[key] for key in settings}
            require_same(wanted, stored, path)
            config = updated(config, wanted)
        with held(path):
            for leftover in path.glob(f".*{PARTIAL}"):
                leftover.unlink()
            yield cls(path, config)


@dataclass(frozen=True)
class StoredRun:
    """What a run folder holds. A run that is going on, or was killed, has no summary."""

    config: RunConfig
    records: list[RoundRecord]
    summary: Summary | None


def read_run(path: Path) -> StoredRun:
    """Read a run's folder, even while it is being written."""
    config, summary = read_config(path), None
    with suppress(FileNotFoundError), _readable(path / SUMMARY):
        summary = Summary.model_validate_json((path / SUMMARY).read_bytes())
    return StoredRun(config, list(read_records(path)), summary)


def require_same(settings: Mapping[str, Scalar], stored: Mapping[str, Scalar], path: Path) -> None:
    """Refuse to carry on the run in a folder with settings that would change its results."""
    for key in sorted(settings.keys() & stored.keys() - _FREE_ON_RESUME):
        if settings[key] != stored[key]:
            raise ConfigError(
                f"{key} = {settings[key]!r}: the run in {path} has {stored[key]!r}; "
                "resume it as it is, or start a new run"
            )


def read_config(path: Path) -> RunConfig:
    """The settings of the run in a folder."""
    if not (path / CONFIG).is_file():
        raise UserError(f"{path} is not a run folder: it has no {CONFIG}")
    return load_config(read_file(path / CONFIG))


def read_records(path: Path) -> Iterator[RoundRecord]:
    """The rounds of the run in a folder, one at a time."""
    with suppress(FileNotFoundError), _readable(path / METRICS):
        yield from map(RoundRecord.model_validate_json, whole_lines(path / METRICS))


def new_folder(parent: Path) -> Path:
    """Make an empty folder that is named for the time."""
    stamp = time.strftime("%Y%m%d-%H%M%S")
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = parent / (stamp if number == 1 else f"{stamp}-{number}")
        with suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Lock a folder. The kernel lets go if this process dies, so no stale lock is ever left."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{path} is in use by another run; wait, or choose another") from None
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _readable(file: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise UserError(f"{file} is damaged: {error.errors()[0]['msg']}") from None
