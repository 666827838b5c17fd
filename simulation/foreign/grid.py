"""A Flower `Grid` of virtual nodes. Nothing in it polls: a reply wakes whoever waits for it."""

import copy
import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from flwr.app import Context, Message, Metadata, RecordDict
from flwr.serverapp import Grid

from fl_app.config import Settings
from simulation import flower_private as flower
from simulation.foreign.parcels import Parcel, pack, unpack
from simulation.foreign.worker import Worker
from strategies import randomness


@dataclass
class _Exchange:
    """A message that was pushed, and whose reply has not been pulled."""

    metadata: Metadata
    message: Parcel | None
    """None once a worker has it."""
    reply: Message | None = None

    @property
    def expiry(self) -> float:
        return self.metadata.created_at + self.metadata.ttl


class VirtualGrid(Grid):
    """Each node takes its messages one at a time and in order, on whichever worker is free."""

    def __init__(self, run: flower.Run, nodes: int, run_config: Settings) -> None:
        self._run, self._run_config = run, dict(run_config)
        # Scattered like Flower's ids, so that no app comes to rely on their order.
        self._partitions = {randomness.integer("node", index): index for index in range(nodes)}
        self._contexts: dict[int, Parcel] = {}
        self._exchanges: dict[str, _Exchange] = {}
        self._inboxes: dict[int, deque[_Exchange]] = {}
        """The waiting messages of each node that is ready or at work."""
        self._ready: deque[int] = deque()
        self._lock = threading.RLock()
        self._work, self._replied = threading.Condition(self._lock), threading.Condition(self._lock)
        self._closed = False
        self._failure: Exception | None = None

    def serve(self, workers: Sequence[Worker]) -> list[threading.Thread]:
        """Hand messages to the workers, each from a thread of its own, until `close`."""
        threads = [threading.Thread(target=self._serve, args=[w], daemon=True) for w in workers]
        for thread in threads:
            thread.start()
        return threads

    def close(self) -> None:
        """Hand out no more messages."""
        with self._lock:
            self._closed = True
            self._work.notify_all()

    @property
    def run(self) -> flower.Run:
        return copy.copy(self._run)

    def set_run(self, run: flower.Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self._partitions)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        exchanges = list(filter(None, map(self._accept, messages)))
        with self._lock:
            for exchange in exchanges:
                node = exchange.metadata.dst_node_id
                self._exchanges[exchange.metadata.message_id] = exchange
                if node not in self._inboxes:
                    self._ready.append(node)
                self._inboxes.setdefault(node, deque()).append(exchange)
            self._work.notify_all()
        return [exchange.metadata.message_id for exchange in exchanges]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        """The replies that are there, in the order of `message_ids` and not of their arrival."""
        with self._lock:
            if self._failure:
                raise self._failure
            replies = [self._pull(message_id) for message_id in dict.fromkeys(message_ids)]
        return [reply for reply in replies if reply is not None]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        message_ids = self.push_messages(messages)
        deadline = float("inf") if timeout is None else time.time() + timeout
        with self._lock:
            for exchange in [self._exchanges[message_id] for message_id in message_ids]:
                while exchange.reply is None and not self._failure:
                    left = min(deadline, exchange.expiry) - time.time()
                    if left < 0:
                        break
                    self._replied.wait(min(left, threading.TIMEOUT_MAX))
            return self.pull_messages(message_ids)

    def _accept(self, message: Message) -> _Exchange | None:
        """As on Flower, a message that cannot be sent is logged, and gets no id."""
        flower.set_message_id(message, uuid.uuid4().hex)
        faults = flower.validate_message(message, is_reply_message=False)
        if message.metadata.dst_node_id not in self._partitions:
            faults.append(f"there is no node {message.metadata.dst_node_id}")
        if faults:
            logging.getLogger("flwr").error("Message not sent: %s", "; ".join(faults))
            return None
        return _Exchange(copy.copy(message.metadata), pack(message))

    def _pull(self, message_id: str) -> Message | None:
        exchange, now = self._exchanges.get(message_id), time.time()
        if exchange is None or exchange.expiry < now:
            self._exchanges.pop(message_id, None)
            return flower.unavailable_message(message_id, self._run.run_id)
        if exchange.reply is None:
            return None
        del self._exchanges[message_id]
        if flower.message_ttl_has_expired(exchange.reply.metadata, now):
            return flower.unavailable_reply(exchange.metadata, "msg_unavail")
        return exchange.reply

    def _serve(self, worker: Worker) -> None:
        try:
            while (exchange := self._next()) is not None:
                self._deliver(exchange, worker)
        except Exception as error:  # Or the ServerApp would wait for this thread's reply for ever.
            with self._lock:
                self._failure = error
                self._replied.notify_all()

    def _next(self) -> _Exchange | None:
        with self._lock:
            self._work.wait_for(lambda: self._ready or self._closed)
            return None if self._closed else self._inboxes[self._ready.popleft()].popleft()

    def _deliver(self, exchange: _Exchange, worker: Worker) -> None:
        node, reply = exchange.metadata.dst_node_id, None
        message, exchange.message = exchange.message, None
        if message and time.time() <= exchange.expiry:
            parcel, context = worker(message, self._contexts.get(node) or self._new_context(node))
            if context:
                self._contexts[node] = context
            reply = unpack(parcel)
            flower.set_message_id(reply, uuid.uuid4().hex)
        with self._lock:
            exchange.reply = reply
            if self._inboxes[node]:
                self._ready.append(node)
            else:
                del self._inboxes[node]
            self._replied.notify_all()

    def _new_context(self, node: int) -> Parcel:
        config: Settings = {
            flower.PARTITION_ID_KEY: self._partitions[node],
            flower.NUM_PARTITIONS_KEY: len(self._partitions),
        }
        return pack(Context(self._run.run_id, node, config, RecordDict(), self._run_config))
