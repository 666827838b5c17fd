"""Showing a submitted run as it goes. It only reads files, so the run does not depend on it."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

from deploy.home import Home
from deploy.jobs import Job, Outcome
from deploy.storage import is_held
from fl_app.console import print_summary, progress
from fl_app.errors import UserError
from fl_app.messaging.refusal import CANNOT_JOIN
from fl_app.records import RoundRecord
from fl_app.run_folder import METRICS, read_run

_TICK = 0.1
_NOTABLE_SECONDS = 3.0


def follow(home: Home, job: Job, patience: float | None = None) -> None:
    """Show a job until it ends. Wait `patience` seconds for a lost server, or `wait-timeout`.

    Raises:
        UserError: unless the run finished and learned something.
    """
    config = job.config()
    if config.privacy.mode == "central" and not job.outcome():
        wait = f"each round waits up to {config.round_timeout:g} s for replies"
        print(f"{wait}; under central privacy those waits are not shown", file=sys.stderr)
    outcome = _watch(home, job, config.wait_timeout if patience is None else patience)
    summary = read_run(job.out).summary
    if summary and summary.rounds:
        print_summary(summary, job.out)
    if outcome.state == "stopped":
        raise UserError(f"run {job.name} was stopped; `fl-deploy resume` carries it on")
    if outcome.state == "failed":
        raise UserError(f"run {job.name} failed: {outcome.reason}")


def _watch(home: Home, job: Job, patience: float) -> Outcome:
    config, before = job.config(), job.progress()
    records, shown = _records(job.out / METRICS, before.round), before.round
    server_seen = waiting_since = time.monotonic()
    waiting = told = ""
    with progress(config, shown + 1) as on_round:
        while True:
            outcome, latest, now = job.outcome(), job.progress(), time.monotonic()
            while shown < latest.round:
                on_round(record := next(records))
                shown = record.round
            for name, error in sorted(latest.errors.items() - before.errors.items()):
                if config.private or error.startswith(CANNOT_JOIN):  # Else a record tells it.
                    print(f"{name}: {error}", file=sys.stderr)
            if outcome:
                return outcome
            before, text = latest, latest.waiting
            if is_held(home.server_lock):
                server_seen = now
            elif now - server_seen < patience:
                text = f"waiting up to {patience:g} s for the server, which is not running"
            else:
                raise UserError(f"the server has ended; run {job.name} carries on when it is back")
            if text != waiting:
                waiting, waiting_since = text, now
            if text and text != told and now - waiting_since > _NOTABLE_SECONDS:
                print(told := text, file=sys.stderr)
            time.sleep(_TICK)


def _records(path: Path, after: int) -> Iterator[RoundRecord]:
    """The records after a round. Ask only for those that the ServerApp has reported."""
    offset = 0
    while True:
        # Opened anew each time, since a resume may replace the file.
        with path.open("rb") as file:
            file.seek(offset)
            record = RoundRecord.model_validate_json(file.readline())
            offset = file.tell()
        if record.round > after:
            yield record
