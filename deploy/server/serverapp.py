"""The ServerApp process: one attempt at a job, from the run folder's checkpoint."""

import logging
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from deploy import children
from deploy import flower_internals as flower
from deploy.home import Home
from deploy.jobs import Job, Outcome
from deploy.server.channel import ChannelLink
from fl_app.console import require_learning
from fl_app.errors import UserError, describe
from fl_app.messaging.federation import MessageFederation
from fl_app.messaging.refusal import check_deployable
from fl_app.records import RoundRecord
from fl_app.rounds import run_rounds
from fl_app.run_folder import RunFolder
from fl_app.tasks.catalogue import build_task

log = logging.getLogger(__name__)


class Reporter:
    """Publishes a run's progress for `submit` and `status`, and passes on a request to stop."""

    def __init__(self, job: Job) -> None:
        self._job, self._progress = job, job.progress()

    def waiting(self, text: str) -> None:
        self._change(waiting=text)

    def trouble(self, node: str, text: str) -> None:
        if self._progress.errors.get(node) != text:
            log.info("%s: %s", node, text)
        self._change(errors=self._progress.errors | {node: text})

    def finished(self, record: RoundRecord) -> None:
        """Note a round that is on disk."""
        self._change(round=record.round)

    def _change(self, **changes: object) -> None:
        if (progress := self._progress.model_copy(update=changes)) != self._progress:
            self._job.report(progress)
            self._progress = progress
        if self._job.must_stop:
            raise KeyboardInterrupt


def run(home: Home, job: Job, channel: Connection) -> None:
    """Carry a job as far as it goes."""
    bundle, reporter = job.bundle(), Reporter(job)
    # The code as it was submitted, whatever has become of the operator's files since.
    config = bundle.unpack(job.path / "bundle")
    check_deployable(config)
    task = build_task(config)
    link = ChannelLink(channel, home.spool)
    federation = MessageFederation(task, link, bundle.signed.order.run, link.expected, reporter)
    with RunFolder.resume(job.out) as folder:
        summary = run_rounds(task, federation, folder, reporter.finished)
    # An earlier ServerApp may have died between the last checkpoint and its report.
    job.report(job.progress().model_copy(update={"round": summary.rounds}))
    require_learning(summary)


def main() -> None:
    """Run the job that the server, which is the parent process, names."""
    channel = children.connect_to_parent()
    home, job, run_id, task_id = sys.argv[2:]
    identity = flower.TaskIdentity
    identity.run_id, identity.task_id = int(run_id), int(task_id)
    identity.node_id = flower.SUPERLINK_NODE_ID
    try:
        run(Home(Path(home)), Job(Path(job)), channel)
        outcome = Outcome(state="finished")
    except KeyboardInterrupt:
        outcome = Outcome(state="stopped")
    except Exception as error:
        if not isinstance(error, UserError):
            log.exception("the run failed")
        outcome = Outcome(state="failed", reason=describe(error))
    channel.send(outcome)


if __name__ == "__main__":
    main()
