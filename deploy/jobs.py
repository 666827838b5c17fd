"""Submitted runs. The operator's commands and the server meet in these files, not on a port."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from deploy.bundle import Bundle, Signed
from deploy.home import Home
from deploy.storage import Stored, write_private
from fl_app.config import RunConfig
from fl_app.errors import UserError


class _Ticket(Stored):
    out: Path
    signed: Signed


class Outcome(Stored):
    """How a job ended."""

    state: Literal["finished", "stopped", "failed"]
    reason: str = ""


class Progress(Stored):
    """What the ServerApp has to tell while it runs."""

    round: int = 0
    """The last finished round."""
    waiting: str = ""
    errors: dict[str, str] = Field(default_factory=dict)
    """Each device's last error, by its name at enrolment."""


@dataclass(frozen=True)
class Job:
    """A run that was submitted. Until it has an outcome, the server carries it on."""

    path: Path

    @classmethod
    def reserve(cls, home: Home) -> Self:
        """A new job, named for the time. The server sees it only after `submit`."""
        home.jobs.mkdir(mode=0o700, exist_ok=True)
        stamp = datetime.now().strftime("%Y%m%d-%H%M%S")
        number = 1 + max((int(path.name.split("-")[0]) for path in _folders(home)), default=0)
        path = home.jobs / f"{number:04}-{stamp}"
        path.mkdir()
        return cls(path)

    @classmethod
    def all(cls, home: Home) -> list[Self]:
        """Every submitted job, oldest first."""
        return [cls(path) for path in _folders(home) if (path / "job.json").exists()]

    @classmethod
    def current(cls, home: Home) -> Self | None:
        """The job that the server is on, or takes next."""
        return next((job for job in cls.all(home) if not job._outcome.exists()), None)

    @classmethod
    def find(cls, home: Home, wanted: str | None) -> Self:
        """The job with this name or run folder. By default the current job, or else the latest."""
        jobs = cls.all(home)
        if wanted is None and jobs:
            return cls.current(home) or jobs[-1]
        for job in reversed(jobs):
            if wanted == job.name or Path(str(wanted)).resolve() == job.out.resolve():
                return job
        raise UserError(
            f"{home.path} has no run {wanted}" if wanted else "no run was submitted yet"
        )

    def submit(self, bundle: Bundle, out: Path) -> None:
        """Hand the job to the server."""
        write_private(self.path / "bundle.fab", bundle.content)
        _Ticket(out=out.absolute(), signed=bundle.signed).write(self.path / "job.json")

    @property
    def name(self) -> str:
        """The job's number and time."""
        return self.path.name

    @property
    def out(self) -> Path:
        """The run folder."""
        return self._ticket().out

    def bundle(self) -> Bundle:
        """What devices are sent."""
        return Bundle((self.path / "bundle.fab").read_bytes(), self._ticket().signed)

    def config(self) -> RunConfig:
        """The run config, as devices are sent it."""
        return self._ticket().signed.order.config

    def progress(self) -> Progress:
        """The ServerApp's latest word."""
        return Progress.read_or_default(self.path / "progress.json")

    def report(self, progress: Progress) -> None:
        """Replace the ServerApp's latest word."""
        progress.write(self.path / "progress.json")

    def outcome(self) -> Outcome | None:
        """How the job ended, or None if it has not."""
        try:
            return Outcome.read(self._outcome)
        except FileNotFoundError:
            return None

    def end(self, outcome: Outcome) -> None:
        """Record how the job ended."""
        outcome.write(self._outcome)

    def ask_to_stop(self) -> None:
        """Have the server stop the job."""
        write_private(self.path / "stop", b"")

    @property
    def must_stop(self) -> bool:
        """Whether the operator asked for a stop."""
        return (self.path / "stop").exists()

    def reopen(self) -> None:
        """Have the server carry on a job that had ended."""
        self.report(Progress(round=self.progress().round))
        (self.path / "stop").unlink(missing_ok=True)
        self._outcome.unlink(missing_ok=True)

    @property
    def _outcome(self) -> Path:
        return self.path / "outcome.json"

    def _ticket(self) -> _Ticket:
        return _Ticket.read(self.path / "job.json")


def _folders(home: Home) -> list[Path]:
    return sorted(home.jobs.glob("[0-9]*-*"), key=lambda path: int(path.name.split("-")[0]))
