"""The operator's side of a run: submit it, stop it, resume it."""

import sys
import time
from pathlib import Path

from deploy.bundle import Bundle
from deploy.home import Home
from deploy.jobs import Job, Outcome
from deploy.storage import is_held
from fl_app.config import RunConfig, Settings, anchored, updated
from fl_app.errors import UserError
from fl_app.messaging.refusal import check_deployable
from fl_app.run_folder import RunFolder

_SERVER_START_SECONDS = 20.0


def submit(home: Home, config: RunConfig, out: Path | None) -> Job:
    """Sign a run, make its run folder, and hand it to the server."""
    check_deployable(config)
    config = _for_devices(anchored(config, Path()), home)
    bundle = Bundle.build(config, home.signing_key())
    _require_free_server(home)
    with RunFolder.create(out, config) as folder:
        out = folder.path
    job = Job.reserve(home)
    job.submit(bundle, out)
    return job


def stop(home: Home) -> Job:
    """End the current run between two steps, and wait until it has ended."""
    if (job := Job.current(home)) is None:
        raise UserError("no run is going on")
    job.ask_to_stop()
    while job.outcome() is None:
        if not is_held(home.server_lock):
            job.end(Outcome(state="stopped"))
        time.sleep(0.1)
    return job


def resume(home: Home, wanted: str | None) -> Job:
    """Have the server carry a run on from its last finished round, unless it already does."""
    job = Job.find(home, wanted)
    # A complete run is only shown again: its devices may be gone, and it would then fail.
    outcome, at_the_end = job.outcome(), job.progress().round == job.config().num_server_rounds
    if outcome and not (outcome.state == "finished" and at_the_end):
        _require_free_server(home)
        job.reopen()
    return job


def _for_devices(config: RunConfig, home: Home) -> RunConfig:
    """The config with the enrolled devices in place of a simulation's number of clients."""
    if not (devices := home.active()):
        raise UserError("no device is enrolled; run `fl-deploy enroll NAME` first")
    played = [device.partition + 1 for device in devices if device.partition is not None]
    count = (config.num_supernodes or max(*played, len(devices))) if played else len(devices)
    changes: Settings = {"num-supernodes": count}
    if config.privacy.mode == "central" and count != len(devices):
        changes["privacy.population"] = config.privacy.population or len(devices)
    return updated(config, changes)


def _require_free_server(home: Home) -> None:
    if job := Job.current(home):
        raise UserError(f"run {job.name} is still going on; wait for it, or `fl-deploy stop` it")
    # A script may have started the server a moment ago.
    deadline = time.monotonic() + _SERVER_START_SECONDS
    if not is_held(home.server_lock):
        print(f"waiting up to {_SERVER_START_SECONDS:g} s for the server to start", file=sys.stderr)
    while not is_held(home.server_lock):
        if time.monotonic() > deadline:
            raise UserError(f"no server is running for {home.path}; start `fl-deploy server`")
        time.sleep(0.1)
