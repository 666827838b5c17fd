"""The device's worker process: fetch a request, answer it, and send the reply."""

import logging
import sys
from functools import partial
from pathlib import Path

import torch
from flwr.app import Message, RecordDict

from deploy import children
from deploy.device import transfer
from deploy.device.connection import FleetConnection, TurnedAway, Untrusted
from deploy.device.transfer import Work
from deploy.kit import DeviceState, Kit
from fl_app.messaging.protocol import Request
from fl_app.messaging.refusal import Refusal
from fl_app.messaging.responder import Responder, explain, reply_to
from fl_app.privacy.modes import client_mechanism

log = logging.getLogger(__name__)


class Session:
    """Keeps one run's model and data in memory."""

    def __init__(self, kit: Kit, state: DeviceState) -> None:
        self._kit, self._state = kit, state
        self._connection = FleetConnection(kit, state.installation())
        self._work: Work | None = None
        self._responder: Responder | None = None

    def handle(self, work: Work) -> None:
        """Carry one request through."""
        if self._work and (self._work.run, self._work.config) != (work.run, work.config):
            self._responder = None
        self._work = work
        try:
            transfer.upload(self._connection, self._reply(work))
        except (TurnedAway, Untrusted) as error:
            log.info("dropped a request: %s", error)

    def _reply(self, work: Work) -> Message:
        message = transfer.download(self._connection, work.delivery)
        return reply_to(message, partial(self._answer, work, message), self._explain)

    def _answer(self, work: Work, message: Message) -> RecordDict:
        if Request.of(message).partition != self._kit.partition:
            raise Refusal("the server asks for a partition that is not the one in the device's kit")
        if self._responder is None:
            state = self._state.runs / work.run / "state"
            self._responder = Responder(work.config, state, self._charge, self._explain)
        return self._responder.answer(message, self._kit.name)

    def _charge(self, multiplier: float, examples: int) -> None:
        from deploy.device import ledger  # The accountant is slow to import.

        work = self._work
        assert work
        mechanism, steps = client_mechanism(work.config, multiplier, examples)
        spend = ledger.Spend(run=work.run, mechanism=mechanism, steps=steps)
        ledger.charge(self._state.ledger, spend, work.config.privacy, work.policy)

    def _explain(self, error: BaseException) -> str:
        text = explain(error)
        # Even the line on which a table fails to fit a schema tells of a row, at no cost in ε.
        if self._work and self._work.policy.protects and not isinstance(error, Refusal):
            return "it failed; the device's log has the cause"
        return text


def main() -> None:
    """Serve the agent, which is the parent process."""
    agent = children.connect_to_parent()
    # Torch imports for seconds at its first step, which must not fall on a round's clock.
    torch.optim.SGD([torch.zeros(1)]).step()
    session = Session(Kit.read(Path(sys.argv[2])), DeviceState(Path(sys.argv[3])))
    while True:
        session.handle(agent.recv())
        agent.send_bytes(b"done")


if __name__ == "__main__":
    main()
