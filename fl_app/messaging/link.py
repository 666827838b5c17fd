"""How the server reaches nodes: one request at a time for each, its reply asked for by name."""

import time
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Message
from flwr.serverapp import Grid

# Flower's error codes for a message, a reply or a node that is no longer there.
_UNAVAILABLE = (3, 4, 5)


@dataclass(frozen=True)
class Node:
    """A node that is online, as the server knows it."""

    id: int
    name: str | None = None
    """Its name at enrolment. A plain Flower federation may have none."""
    partition: int | None = None
    """The simulated client that it was enrolled to play."""
    start: int = 0
    """Changes when the node is restarted."""

    def __str__(self) -> str:
        return self.name or f"node-{self.id}"


@dataclass(frozen=True)
class Lost:
    """A reply that will never come."""

    cause: str


class Link(Protocol):
    """Requests and replies. A ticket names one request, so no reply can answer another."""

    @property
    def capacity(self) -> int:
        """How many bytes of replies may wait to be received."""

    def nodes(self) -> list[Node]:
        """The nodes that are online."""

    def send(self, message: Message) -> str:
        """Send a request, and return its ticket."""

    def receive(self, ticket: str, wait: float) -> Message | Lost | None:
        """The reply, or None if it is not there within `wait` seconds. A reply ends the ticket."""

    def withdraw(self, ticket: str) -> None:
        """End a ticket whose reply is no longer wanted."""


class GridLink:
    """A link over any Flower `Grid`."""

    capacity = 256 << 20
    """A stock SuperLink keeps every waiting reply in memory."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid

    def nodes(self) -> list[Node]:
        return [Node(node.node_id, node.name or None) for node in self.grid.get_nodes()]

    def send(self, message: Message) -> str:
        return next(iter(self.grid.push_messages([message])), None) or ""

    def receive(self, ticket: str, wait: float) -> Message | Lost | None:
        if not ticket:
            return Lost("the SuperLink did not take the request")
        deadline, pause = time.monotonic() + wait, 0.005
        while True:
            for reply in self.grid.pull_messages([ticket]):
                if reply.metadata.reply_to_message_id == ticket:
                    gone = reply.has_error() and reply.error.code in _UNAVAILABLE
                    return Lost("it went offline") if gone else reply
            if (left := deadline - time.monotonic()) <= 0:
                return None
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, 0.25)

    def withdraw(self, ticket: str) -> None:
        """A `Grid` cannot take a request back; its reply is simply never asked for."""
