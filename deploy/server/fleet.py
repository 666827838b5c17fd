"""The Fleet API: Flower's handlers, behind the checks that they leave out.

By themselves they let one device send requests to the others, answer for them, read or delete any
object, and upload without end. Here a device reaches only the request that is open for it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import Message as Proto

from deploy import objects, wire
from deploy.flower_internals import fleet_handlers, fleet_pb2, heartbeat_pb2, message_pb2
from deploy.server.devices import Device
from deploy.server.superlink import Errand, SuperLink
from deploy.wire import Cause, Denied

_SPARE_OBJECTS = 64


class Call:
    """One authenticated call. Each public method is the Fleet endpoint of the same name."""

    def __init__(
        self,
        link: SuperLink,
        device: Device,
        headers: Mapping[str, str],
        closed: Callable[[], Awaitable[object]],
    ) -> None:
        self._link, self.device, self._headers, self._closed = link, device, headers, closed
        self._state, self._spool = link.state, link.spool

    async def activate_node(self, _: fleet_pb2.ActivateNodeRequest) -> Proto:
        # Flower would lock a restarted device out for a minute.
        self._heard()
        self.device.starts += 1
        if errand := self._link.errands.get(self.device.node_id):
            errand.fail("it was restarted")
        return fleet_pb2.ActivateNodeResponse(node_id=self.device.node_id)

    async def deactivate_node(self, _: fleet_pb2.DeactivateNodeRequest) -> Proto:
        self.device.online_until = 0.0
        return fleet_pb2.DeactivateNodeResponse()

    async def send_node_heartbeat(self, _: heartbeat_pb2.SendNodeHeartbeatRequest) -> Proto:
        self._heard()
        return heartbeat_pb2.SendNodeHeartbeatResponse(success=True)

    async def pull_messages(self, request: fleet_pb2.PullMessagesRequest) -> Proto:
        """Hold the poll until there is news: a request leaves at once, and idling is free."""
        device = self.device
        self._heard()
        device.polls = poll = device.polls + 1
        if not (answer := self._next(request)).messages_list:
            device.news.clear()
            news, closed = map(asyncio.ensure_future, (device.news.wait(), self._closed()))
            await asyncio.wait(
                (news, closed), timeout=wire.POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if not closed.done():
                answer = self._next(request)
            elif poll == device.polls:
                device.hung_up()
            news.cancel()
            closed.cancel()
        return answer

    async def get_run(self, request: Any) -> Proto:
        self._require_run(request.run_id)
        return fleet_handlers.get_run(request, self._state)

    async def get_fab(self, request: Any) -> Proto:
        self._require_run(request.run_id)
        return fleet_handlers.get_fab(request, self._state)

    async def pull_object(self, request: message_pb2.PullObjectRequest) -> Proto:
        _require(request.object_id in self._errand(request.run_id).objects)
        return fleet_handlers.pull_object(request, self._state)

    async def confirm_message_received(
        self, request: message_pb2.ConfirmMessageReceivedRequest
    ) -> Proto:
        _require(request.message_object_id == self._errand(request.run_id).ticket)
        return fleet_handlers.confirm_message_received(request, self._state, self._spool)

    async def push_messages(self, request: fleet_pb2.PushMessagesRequest) -> Proto:
        if len(request.messages_list) != 1 or len(request.message_object_trees) != 1:
            raise Denied(Cause.MALFORMED, "a call carries one reply")
        label, tree = request.messages_list[0].metadata, request.message_object_trees[0]
        errand = self._errand(label.run_id)
        _require(label.reply_to_message_id == errand.ticket and errand.reply in (None, tree))
        _require(label.src_node_id == self.device.node_id and label.message_id == tree.object_id)
        names = objects.names(tree)
        if len(names) > 2 * len(errand.objects) + errand.allowance // 65536 + _SPARE_OBJECTS:
            raise _too_large(errand)
        if not all(len(name) == 64 and set(name) <= set("0123456789abcdef") for name in names):
            raise Denied(Cause.MALFORMED, "an object's name is not a hash")
        answer = fleet_handlers.push_messages(request, self._state)
        if errand.ticket not in self._state.message_ins_id_to_message_res_id:
            errand.fail("Flower refused its reply")
            raise _not_wanted()
        errand.reply, errand.missing = tree, set(answer.objects_to_push)
        self._arrived(errand, "")
        return answer

    async def push_object(self, request: message_pb2.PushObjectRequest) -> Proto:
        errand = self._errand(request.run_id)
        if request.object_id not in errand.missing:
            # Sent again, because our answer was lost.
            sent = objects.names(errand.reply) if errand.reply else []
            return message_pb2.PushObjectResponse(stored=request.object_id in sent)
        errand.allowance -= len(request.object_content)
        if errand.allowance < 0:
            raise _too_large(errand)
        answer = fleet_handlers.push_object(request, self._state)
        if answer.stored:
            self._arrived(errand, request.object_id)
        else:
            errand.fail("its upload stalled, was corrupt, or did not fit on the server's disk")
        return answer

    def _heard(self) -> None:
        self.device.heard(self._headers.get(wire.INSTALLATION))

    def _next(self, request: fleet_pb2.PullMessagesRequest) -> fleet_pb2.PullMessagesResponse:
        errand = self._link.errands.get(self.device.node_id)
        if errand is None or errand.settled.is_set() or self.device.enrolment.revoked:
            return fleet_pb2.PullMessagesResponse()
        # Once confirmed, a request has left the spool and is never sent twice: under local
        # privacy a second reply would be a second release.
        never_came = self._headers.get(wire.HOLDING, errand.ticket) != errand.ticket
        stored = self._state.message_ins_store.get(errand.ticket)
        if never_came and stored and errand.ticket in self._spool:
            stored.metadata.delivered_at = ""
        return fleet_handlers.pull_messages(request, self._state, self._spool)

    def _require_run(self, run_id: int) -> None:
        _require(run_id != 0 and run_id == self._link.run_id)

    def _errand(self, run_id: int) -> Errand:
        self._require_run(run_id)
        errand = self._link.errands.get(self.device.node_id)
        if errand is None or errand.lost:
            raise _not_wanted()
        return errand

    def _arrived(self, errand: Errand, name: str) -> None:
        errand.missing.discard(name)
        if not errand.missing:
            errand.settled.set()


ENDPOINTS = {
    wire.PREFIX + name.replace("_", "-"): method
    for name, method in vars(Call).items()
    if not name.startswith("_")
}
"""Every path that the public port serves, with its handler."""


def _not_wanted() -> Denied:
    return Denied(Cause.NOT_WANTED, "the server has no such request open for this device")


def _require(condition: bool) -> None:
    if not condition:
        raise _not_wanted()


def _too_large(errand: Errand) -> Denied:
    errand.fail("its reply was larger than the model allows")
    return Denied(Cause.TOO_LARGE, "the reply is larger than the model allows")
