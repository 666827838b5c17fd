"""Fetching a request's objects and sending a reply's, several at a time."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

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

# Each object is a call of its own, so on a long link the round trips must overlap.
_LANES = 4


@dataclass(frozen=True)
class Delivery:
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


@dataclass(frozen=True)
class Work:
    """A request that the agent has admitted, as the worker gets it."""

    delivery: Delivery
    run: str
    config: RunConfig
    policy: Policy


def download(connection: FleetConnection, delivery: Delivery) -> Message:
    """The whole request. The server is then told so, and never sends it again."""

    def fetch(name: str) -> bytes:
        request = message_pb2.PullObjectRequest(run_id=delivery.run_id, object_id=name)
        answer = connection.insist("pull-object", request, message_pb2.PullObjectResponse)
        return answer.object_content

    names = objects.names(delivery.tree)
    with ThreadPoolExecutor(_LANES) as lanes:
        contents = dict(zip(names, lanes.map(fetch, names), strict=True))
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

    def push(name: str) -> None:
        request = message_pb2.PushObjectRequest(
            run_id=reply.metadata.run_id,
            session_id=session.session_id,
            object_id=name,
            object_content=parts[name].deflate(),
        )
        if not connection.insist("push-object", request, message_pb2.PushObjectResponse).stored:
            raise TurnedAway(Cause.NOT_WANTED, "the server did not take the whole reply")

    with ThreadPoolExecutor(_LANES) as lanes:
        list(lanes.map(push, dict.fromkeys(session.objects_to_push)))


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
