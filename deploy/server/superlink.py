"""Flower's SuperLink state, with one open run and at most one open request for each device."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

from deploy import flower_internals as flower
from deploy import objects, wire
from deploy.bundle import NAME, PUBLISHER, Bundle
from deploy.flower_internals import message_pb2, node_pb2
from deploy.objects import Tree
from deploy.server.devices import Device, Devices
from deploy.server.spool import Spool
from fl_app.messaging.link import Lost, Node


class LinkState(flower.InMemoryLinkState):
    """Flower's state, kept in memory: the run folder, not a database, is what outlives a crash."""

    def _cleanup_expired_task_tokens_locked(self) -> None:
        """A run needs no heartbeat here: the server is its ServerApp's parent, and sees it end."""


@dataclass
class Errand:
    """A request to a device, and as much of the reply as has arrived."""

    ticket: str
    device: Device
    objects: set[str]
    allowance: int
    """How many more bytes of reply are accepted."""
    reply: Tree | None = None
    missing: set[str] = field(default_factory=set)
    lost: Lost | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the whole reply is there, or cannot come."""

    def fail(self, cause: str) -> None:
        """Give up on the reply, unless it has arrived."""
        if not self.settled.is_set():
            self.lost = Lost(cause)
            self.settled.set()


class SuperLink:
    """What the public port and the ServerApp share. It is used from one event loop only."""

    def __init__(self, devices: Devices, spool: Spool) -> None:
        self.devices, self.spool = devices, spool
        self.state = LinkState(flower.NoOpFederationManager(), spool)
        self.run_id = 0
        self.errands: dict[int, Errand] = {}
        self._tickets: dict[str, Errand] = {}
        self._stock_welcome = True

    def open_run(self, bundle: Bundle, *, stock_welcome: bool) -> int:
        """Start serving a bundle, and return the id of the run's ServerApp task."""
        fab = flower.Fab("", bundle.content, {wire.ORDER: bundle.signed.model_dump_json()})
        self.run_id = self.state.create_run(
            fab_id=f"{PUBLISHER}/{NAME}",
            fab_version=wire.RELEASE,
            fab_hash=self.state.store_fab(fab),
            override_config=bundle.signed.order.settings,
            federation_id=flower.NOOP_FEDERATION_ID,
            federation_config=None,
            flwr_aid=flower.NOOP_FLWR_AID,
            primary_task_type=flower.TaskType.SERVER_APP,
        )
        task = self.state.run_ids[self.run_id].run.primary_task_id or 0
        self.state.claim_task(task)
        self.state.activate_task(task)
        self._stock_welcome = stock_welcome
        return task

    def close_run(self) -> None:
        """Drop the run, with all its requests and replies."""
        for ticket in list(self._tickets):
            self.withdraw(ticket)
        self.state.stop_run(self.run_id)
        self.state.fab_store.clear()
        self.run_id = 0

    def nodes(self) -> list[Node]:
        """The devices that can be sent a request."""
        nodes = []
        for device in self.devices.by_id.values():
            if self._unwelcome(device):
                device.problem = "a stock SuperNode takes no part in local or record privacy"
            elif device.online:
                enrolment = device.enrolment
                nodes.append(
                    Node(device.node_id, enrolment.name, enrolment.partition, device.starts)
                )
        return nodes

    def expected(self) -> int:
        """How many devices could take part, if all were online."""
        return sum(
            not device.enrolment.revoked and not self._unwelcome(device)
            for device in self.devices.by_id.values()
        )

    def _unwelcome(self, device: Device) -> bool:
        return device.online and device.stock and not self._stock_welcome

    def offer(self, tree: Tree) -> list[str]:
        """Make room for a request, and return the objects whose files the spool still needs."""
        return self.spool.preregister(self.run_id, tree)

    def post(self, header: message_pb2.Message, tree: Tree, allowance: int) -> None:
        """Send an offered request whose files are written. It replaces the device's last one."""
        message = flower.message_from_proto(header)
        device = self.devices.by_id[message.metadata.dst_node_id]
        if earlier := self.errands.get(device.node_id):
            self.withdraw(earlier.ticket)
        errand = Errand(tree.object_id, device, set(objects.names(tree)), allowance)
        for name in errand.objects:
            self.spool.adopt(name)
        self.errands[device.node_id] = self._tickets[errand.ticket] = errand
        self.state.nodes[device.node_id] = node_pb2.NodeInfo(
            node_id=device.node_id, status="online"
        )
        if self.state.store_message_ins(message) is None:
            errand.fail("the SuperLink did not take the request")
        device.news.set()

    async def collect(self, ticket: str, wait: float) -> Tree | Lost | None:
        """The tree of a reply whose every object is in the spool, if there is one in time."""
        errand, deadline = self._tickets[ticket], time.monotonic() + wait
        while True:
            if not errand.device.online:
                errand.fail("it went offline")
            if errand.device.enrolment.revoked:
                return Lost("it was revoked")
            if errand.settled.is_set():
                return errand.lost or errand.reply
            if (left := deadline - time.monotonic()) <= 0:
                return None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(errand.settled.wait(), min(left, 0.25))

    def withdraw(self, ticket: str) -> None:
        """Forget a request and its reply. Whatever comes for it later is turned away."""
        if (errand := self._tickets.pop(ticket, None)) is None:
            return
        del self.errands[errand.device.node_id]
        self.state.delete_messages({ticket})
        self.spool.delete(ticket)
        for name in reversed(objects.names(errand.reply) if errand.reply else []):
            self.spool.delete(name)
        if errand.lost or not errand.settled.is_set():
            errand.device.news.set()
