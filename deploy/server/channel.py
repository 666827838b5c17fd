"""The ServerApp's link to the SuperLink, which is its parent process."""

from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from flwr.app import Message

from deploy import flower_internals as flower
from deploy import objects
from fl_app.messaging.link import Lost, Node
from fl_app.messaging.protocol import arrays_of

_SPARE_BYTES = 1 << 20


class ChannelLink:
    """Calls go over a private socket pair, and objects through the spool's files."""

    capacity = 8 << 30
    """Replies wait on disk, so as a rule a whole cohort trains at once."""

    def __init__(self, channel: Connection, spool: Path) -> None:
        self._channel, self._spool = channel, spool
        self._allowances: dict[str, int] = {}

    def nodes(self) -> list[Node]:
        return list(self._call("nodes"))

    def expected(self) -> int:
        """How many devices could take part, if all were online."""
        return int(self._call("expected"))

    def send(self, message: Message) -> str:
        tree, parts = objects.take_apart(message)
        for name in self._call("offer", tree):
            (self._spool / name).write_bytes(parts[name].deflate())
        arrays = sum(record.count_bytes() for record in arrays_of(message).values())
        # Twice the model, so that a reply in the wrong precision is refused for that reason.
        self._allowances[tree.object_id] = allowance = 2 * arrays + _SPARE_BYTES
        header = flower.message_to_proto(flower.remove_content_from_message(message))
        self._call("post", header, tree, allowance)
        return tree.object_id

    def receive(self, ticket: str, wait: float) -> Message | Lost | None:
        found: objects.Tree | Lost | None = self._call("collect", ticket, wait)
        if found is None:
            return None
        try:
            if isinstance(found, Lost):
                return found
            files = {name: self._spool / name for name in objects.names(found)}
            return objects.assemble(
                found.object_id, lambda name: files[name].read_bytes(), self._allowances[ticket]
            )
        except ValueError as error:
            return Lost(f"what it sent cannot be read: {error}")
        finally:
            self.withdraw(ticket)

    def withdraw(self, ticket: str) -> None:
        self._allowances.pop(ticket, None)
        self._call("withdraw", ticket)

    def _call(self, *call: object) -> Any:
        self._channel.send(call)
        return self._channel.recv()
