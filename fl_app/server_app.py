"""The ServerApp, for Flower's own runtime: `flwr run`."""

import logging
import time
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fl_app.config import anchored, load_config, updated
from fl_app.console import print_summary, require_learning
from fl_app.errors import UserError
from fl_app.messaging.federation import MessageFederation
from fl_app.messaging.link import GridLink
from fl_app.messaging.refusal import check_deployable
from fl_app.records import RoundRecord
from fl_app.rounds import run_rounds
from fl_app.run_folder import RunFolder
from fl_app.tasks.catalogue import build_task

# Flower streams this logger to `flwr run --stream`.
log = logging.getLogger("flwr")
app = ServerApp()

_SETTLE_SECONDS = 1.0


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the rounds, and leave a run folder under the SuperLink's current folder."""
    config = anchored(load_config(context.run_config), Path())
    check_deployable(config)
    link = GridLink(grid)
    count = config.num_supernodes or _count_nodes(link, config.wait_timeout)
    config = updated(config, {"num-supernodes": count})
    task = build_task(config)
    federation = MessageFederation(task, link, f"{context.run_id:x}", lambda: count, _Log())
    with RunFolder.create(None, config) as folder:
        summary = run_rounds(task, federation, folder, _log_round)
    print_summary(summary, folder.path.absolute())
    require_learning(summary)


def _count_nodes(link: GridLink, timeout: float) -> int:
    """The number of nodes, once it has stopped changing."""
    deadline, before = time.monotonic() + timeout, 0
    while (count := len(link.nodes())) != before or not count:
        if time.monotonic() > deadline:
            raise UserError(f"after wait-timeout = {timeout:g} s, {count} nodes are connected")
        before = count
        time.sleep(_SETTLE_SECONDS)
    return count


def _log_round(record: RoundRecord) -> None:
    told = record.model_dump(include={"accuracy", "loss", "epsilon", "skipped"}, exclude_none=True)
    log.info("round %d: %s", record.round, told)


class _Log:
    def __init__(self) -> None:
        self._last = ""

    def waiting(self, text: str) -> None:
        if text and text != self._last:
            log.info("%s", text)
            self._last = text

    def trouble(self, node: str, text: str) -> None:
        log.warning("%s: %s", node, text)
