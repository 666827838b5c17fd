"""A device's poll for requests, which outlasts a server's restart and a broken link."""

import logging
import queue
import random
import time

from deploy import wire
from deploy.device.connection import FleetConnection, TurnedAway, Unreachable, Untrusted
from deploy.device.transfer import Delivery
from deploy.flower_internals import fleet_pb2, heartbeat_pb2
from deploy.wire import Cause

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 5.0


class Inbox:
    """Polls for requests, also while one is worked on: the polls are the device's heartbeat."""

    def __init__(self, connection: FleetConnection) -> None:
        self._connection = connection
        self.deliveries: queue.SimpleQueue[Delivery | Exception] = queue.SimpleQueue()
        """Requests, and last of all the reason why polling has ended."""
        self.wanted = ""
        """The request that the server waits for."""
        self._holding, self._joined = "", False

    def poll(self) -> None:
        """Poll for ever, or until the server turns the device away for good."""
        pause, complaint = 0.1, "not yet connected"
        while True:
            try:
                if not self._joined:
                    self.announce()
                    self._joined = True
                if complaint:
                    # A poll is held, and would tell only seconds later that the server is back.
                    self._connection.post(
                        "send-node-heartbeat", heartbeat_pb2.SendNodeHeartbeatRequest()
                    )
                    log.info("connected to %s", self._connection.kit.server)
                pause, complaint = 0.1, ""
                self._poll_once()
            except Exception as error:
                if not self._may_pass(error):
                    self.wanted = ""
                    self.deliveries.put(error)
                    return
                # Each kind of trouble is logged once, though its details change.
                if (kind := " ".join(str(error).split()[:2])) != complaint:
                    log.warning("%s. Trying again", error)
                    complaint = kind
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)

    def announce(self) -> None:
        """Say that the device starts afresh: the server drops its request, and greets it anew."""
        self._connection.post("activate-node", fleet_pb2.ActivateNodeRequest())

    def _poll_once(self) -> None:
        response = self._connection.post(
            "pull-messages", fleet_pb2.PullMessagesRequest(), {wire.HOLDING: self._holding}
        )
        self.wanted = response.headers.get(wire.WANTED, "")
        answer = fleet_pb2.PullMessagesResponse.FromString(response.content)
        for header, tree in zip(answer.messages_list, answer.message_object_trees, strict=True):
            self._holding = tree.object_id
            self.deliveries.put(Delivery(header, tree))

    def _may_pass(self, error: Exception) -> bool:
        """At the start, a refusal is a mistake to show. Later, the operator may mend it."""
        if isinstance(error, TurnedAway):
            passing = error.cause in (Cause.CLOCK, Cause.LOCKED_OUT)
            return passing or (self._joined and error.cause != Cause.REVOKED)
        return isinstance(error, Unreachable) or (self._joined and isinstance(error, Untrusted))
