"""Fetching a request's objects and sending a reply's, several at a time."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from flwr.app import Error, Message

from deploy import flower_internals as flower
from deploy import objects, wire
from deploy.bundle import Bundle, Signed
from deploy.device.connection import FleetConnection, TurnedAway
from deploy.device.policy import Policy
from deploy.flower_internals import fab_pb2, fleet_pb2, message_pb2, run_pb2
from deploy.wire import Cause
from fl_app.config import RunConfig
from fl_app.messaging.refusal import APP_FAILED, Refusal

# While one lane waits for an answer, the other keeps a long link busy.
_LANES = 2


class Delivery(NamedTuple):
    """A request as a poll returns it: its label, and the names of its objects."""

    header: message_pb2.Message
    tree: objects.Tree

    @property
    def ticket(self) -> str:
        """The request's id."""
        return self.tree.object_id

    @property
    def run_id(self) -> int:
        """Flower's number for the run, which a restart of the server changes."""
        return self.header.metadata.run_id


class Work(NamedTuple):
    """A request that the agent has admitted, as the worker gets it."""

    delivery: Delivery
    run: str
    config: RunConfig
    policy: Policy


def download(connection: FleetConnection, delivery: Delivery) -> Message:
    """The whole request. The server is then told so, and never sends it again."""
    contents: dict[str, bytes] = {}

    def fetch(names: list[str]) -> None:
        while names:
            requests = [
                message_pb2.PullObjectRequest(run_id=delivery.run_id, object_id=name)
                for name in names[: wire.BATCH_CALLS]
            ]
            for answer in connection.batch("pull-object", requests, message_pb2.PullObjectResponse):
                contents[names.pop(0)] = answer.object_content

    _in_lanes(fetch, objects.names(delivery.tree))
    receipt = message_pb2.ConfirmMessageReceivedRequest(
        run_id=delivery.run_id, message_object_id=delivery.ticket
    )
    connection.insist(
        "confirm-message-received", receipt, message_pb2.ConfirmMessageReceivedResponse
    )
    return objects.assemble(delivery.ticket, contents.__getitem__)


def upload(connection: FleetConnection, reply: Message) -> None:
    """Send a reply."""
    tree, parts = objects.take_apart(reply)
    header = flower.message_to_proto(flower.remove_content_from_message(reply))
    announcement = fleet_pb2.PushMessagesRequest(
        messages_list=[header], message_object_trees=[tree]
    )
    session = connection.insist("push-messages", announcement, fleet_pb2.PushMessagesResponse)

    def push(names: list[str]) -> None:
        while names:
            requests: list[message_pb2.PushObjectRequest] = []
            size = 0
            while names and size < wire.BATCH_BYTES and len(requests) < wire.BATCH_CALLS:
                content = parts[name := names.pop()].deflate()
                size += len(content)
                requests.append(
                    message_pb2.PushObjectRequest(
                        run_id=reply.metadata.run_id,
                        session_id=session.session_id,
                        object_id=name,
                        object_content=content,
                    )
                )
            answers = connection.batch("push-object", requests, message_pb2.PushObjectResponse)
            if not all(answer.stored for answer in answers):
                raise TurnedAway(Cause.NOT_WANTED, "the server did not take the whole reply")

    _in_lanes(push, list(dict.fromkeys(session.objects_to_push)))


def fetch_bundle(connection: FleetConnection, run_id: int) -> Bundle:
    """A run's bundle and signed order, unchecked."""
    asked = run_pb2.GetRunRequest(run_id=run_id)
    run = connection.insist("get-run", asked, run_pb2.GetRunResponse).run
    wanted = fab_pb2.GetFabRequest(run_id=run_id, hash_str=run.fab_hash)
    fab = connection.insist("get-fab", wanted, fab_pb2.GetFabResponse).fab
    if wire.ORDER not in fab.verifications:
        raise Refusal("the run is not signed by this device's operator")
    return Bundle(fab.content, Signed.parse(fab.verifications[wire.ORDER].encode(), "the order"))


def decline(connection: FleetConnection, delivery: Delivery, reason: str) -> None:
    """Answer a request with an error, whether or not it was downloaded."""
    error = Error(APP_FAILED, reason)
    upload(connection, Message(error, reply_to=flower.message_from_proto(delivery.header)))


def _in_lanes(move: Callable[[list[str]], None], names: list[str]) -> None:
    share = -(-len(names) // _LANES)
    with ThreadPoolExecutor(_LANES) as lanes:
        list(lanes.map(move, [names[lane * share :][:share] for lane in range(_LANES)]))
