"""`fl-deploy status`: the server, the latest run and every device."""

import time
from datetime import UTC, datetime

from pydantic import BaseModel

from deploy.home import Home
from deploy.jobs import Job, Progress
from deploy.presence import Presence, Sighting
from deploy.storage import is_held

_RENEW_DAYS = 60


class DeviceStatus(BaseModel):
    """One device. `last_seen` is in Unix time."""

    name: str
    state: str
    last_seen: float | None
    last_error: str


class RunStatus(BaseModel):
    """The run that is going on, or else the latest."""

    name: str
    folder: str
    state: str
    round: int
    rounds: int
    detail: str
    """What it waits for, or why it failed."""


class Status(BaseModel):
    """A deployment at one moment."""

    server: str
    running: bool
    certificate_expires: datetime
    run: RunStatus | None
    devices: list[DeviceStatus]

    def lines(self) -> list[str]:
        """The status as plain text."""
        expiry = self.certificate_expires
        due = (expiry - datetime.now(UTC)).days < _RENEW_DAYS
        lines = [
            f"server {self.server}: {'running' if self.running else 'not running'}",
            f"certificate valid until {expiry:%Y-%m-%d}" + ("; run `fl-deploy renew`" * due),
        ]
        if run := self.run:
            lines.append(f"run {run.name}: {run.state}, round {run.round} of {run.rounds}")
            lines += [f"  {text}" for text in (run.folder, run.detail) if text]
        rows = [("DEVICE", "STATE", "LAST SEEN", "LAST ERROR")]
        rows += [(d.name, d.state, _ago(d.last_seen), d.last_error) for d in self.devices]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return [*lines, "", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]


def status_of(home: Home) -> Status:
    """Read the status from the operator's folder."""
    running, sightings = is_held(home.server_lock), Presence.read_or_default(home.presence).devices
    job = Job.find(home, None) if Job.all(home) else None
    progress = job.progress() if job else Progress()
    devices = []
    for device in home.enrolments():
        seen = sightings.get(device.node_id, Sighting())
        state = "online (stock)" if seen.stock else "online"
        state = "revoked" if device.revoked else state if running and seen.online else "offline"
        error = seen.problem or progress.errors.get(device.name, "")
        devices.append(
            DeviceStatus(name=device.name, state=state, last_seen=seen.last_seen, last_error=error)
        )
    return Status(
        server=str(home.server),
        running=running,
        certificate_expires=home.certificate_expiry(),
        run=_run(job, progress, running=running) if job else None,
        devices=devices,
    )


def _run(job: Job, progress: Progress, *, running: bool) -> RunStatus:
    state, detail = ("running", progress.waiting) if running else ("waiting for the server", "")
    if outcome := job.outcome():
        state, detail = outcome.state, outcome.reason
    return RunStatus(
        name=job.name,
        folder=str(job.out),
        state=state,
        round=progress.round,
        rounds=job.config().num_server_rounds,
        detail=detail,
    )


def _ago(moment: float | None) -> str:
    if moment is None:
        return "never"
    seconds = max(0.0, time.time() - moment)
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    size, unit = next((pair for pair in units if seconds >= 2 * pair[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit} ago"
