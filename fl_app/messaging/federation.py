"""The round loop's clients, when they are nodes that answer Flower messages."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flwr.app import Message, MetricRecord, RecordDict

from fl_app.composition import build_rule
from fl_app.evaluation import Scores, score
from fl_app.federation import NO_REPLY, Assignment, ClientScores
from fl_app.messaging import frozen, protocol
from fl_app.messaging.link import Link, Lost, Node
from fl_app.messaging.protocol import Evaluation, Request
from fl_app.messaging.refusal import Refusal
from fl_app.messaging.roll import Member, Roll, Watcher
from fl_app.messaging.votes import Votes
from fl_app.tasks.catalogue import build_model, layout_of
from fl_app.tasks.task import Task
from strategies.flower.replies import COUNT_KEY, encode, read_reply
from strategies.intake import Intake, Tally
from strategies.layout import Weights
from strategies.reasons import printable
from strategies.updates import EMPTY, Rejection, Updates

# A request outlives its deadline, so that a reply that was on time can wait its turn to be read.
_SPARE_SECONDS = 3600.0


class MessageFederation:
    """A `Federation` over a `Link`. It reads one reply at a time, in the cohort's order."""

    replayable = False

    def __init__(
        self,
        task: Task,
        link: Link,
        run: str,
        expected: Callable[[], int],
        watcher: Watcher,
    ) -> None:
        """`run` is a lasting name in hex digits; `expected` counts the nodes that should come."""
        self._config, self._link, self._run = task.config, link, run
        self._expected, self._watcher, self._task = expected, watcher, task
        self._central = task.config.privacy.mode == "central"
        self.quorum = 0.0 if self._central else task.config.quorum
        model = build_model(task)
        self._layout = layout_of(model, task.config)
        self._frozen = frozen.fingerprints(model, self._layout)
        self._test_set = task.server_data()
        self._model = None if self._test_set is None else model
        self._least_voters = build_rule(task.config).least_voters
        self._roll = Roll(link, self._greet, watcher)
        self._members: list[Member] = []
        self._votes = Votes() if task.config.strategy.name == "scaffold" else None

    def roster(self) -> Sequence[str]:
        config, expected = self._config, self._expected()
        # Kits that are made during a run may be weeks from their devices.
        counted = min(expected, config.num_supernodes or expected)
        # With fewer than the rule needs, every round would be skipped while a device restarts.
        share = max(self.quorum * counted, (self._least_voters - 0.5) / config.fraction_train)
        needed = 1 if self._central else max(1, min(counted, math.ceil(share - 1e-9)))
        self._members = self._roll.gather(expected, needed, config.wait_timeout)
        return [member.name for member in self._members]

    def size(self, client: int) -> int:
        return self._members[client].examples or 0

    def train(
        self, assignment: Assignment, cohort: Sequence[int], intake: Intake
    ) -> Iterator[Tally]:
        records = {protocol.WEIGHTS: encode(assignment.weights)}
        if self._votes:
            self._votes.begin(assignment)
        if assignment.control is not None:
            records[protocol.CONTROL] = encode({"c": assignment.control})

        def send(member: Member) -> str:
            return self._send(
                member.node,
                protocol.TRAIN,
                records,
                round=assignment.round,
                saved_round=assignment.saved_round,
                counted=self._votes.last_counted(member.name) if self._votes else None,
                noise=assignment.noise.get(member.name),
                examples=member.examples,
            )

        for member, reply in self._exchange(cohort, send, self._layout.nbytes):
            result = self._read(member.name, reply, assignment.weights)
            if isinstance(result, Rejection) and result.reason != EMPTY:
                self._failed(member, result.reason)
            tally = intake.take_all([result], reused=False)
            del reply, result  # Each holds a model, and the next is about to be read.
            if self._votes:
                self._votes.add(tally)
            yield tally

    def test(self, weights: Weights) -> Scores | None:
        if self._model is None:
            return None
        self._layout.load(self._model, weights)
        return score(self._task, self._model, self._test_set)

    def evaluate(self, weights: Weights, cohort: Sequence[int]) -> list[ClientScores]:
        records = {protocol.WEIGHTS: encode(weights)}
        results = []
        for member, reply in self._exchange(
            cohort, lambda member: self._send(member.node, protocol.EVALUATE, records), 1
        ):
            try:
                if isinstance(reply, Lost):
                    raise Refusal(f"{NO_REPLY}: {reply.cause}")
                if reply.has_error():
                    raise Refusal(f"error: {reply.error.reason}")
                if (told := Evaluation.of(reply)).count:
                    results.append(ClientScores(member.name, Scores(told.count, told.means)))
            except Refusal as refusal:
                self._failed(member, printable(str(refusal)))
        return results

    def _greet(self, node: Node) -> str:
        return self._send(node, protocol.HELLO, {}, frozen=self._frozen)

    def _send(self, node: Node, kind: str, records: dict[str, Any], **fields: Any) -> str:
        note = Request(run=self._run, name=node.name, partition=node.partition, **fields)
        content = RecordDict({**records, note.KEY: note.record()})
        ttl = max(self._config.round_timeout, self._config.wait_timeout) + _SPARE_SECONDS
        return self._link.send(Message(content, node.id, kind, ttl=ttl))

    def _exchange(
        self, cohort: Sequence[int], send: Callable[[Member], str], reply_bytes: int
    ) -> Iterator[tuple[Member, Message | Lost]]:
        """Each member's reply, with no more requests open than the link has room for."""
        width = max(1, self._link.capacity // reply_bytes)
        unsent = deque(self._members[client] for client in cohort)
        sent: deque[tuple[Member, str, float]] = deque()
        while unsent or sent:
            while unsent and len(sent) < width:
                member = unsent.popleft()
                sent.append((member, send(member), time.monotonic() + self._config.round_timeout))
            member, ticket, deadline = sent.popleft()
            yield member, self._wait(member, ticket, deadline)
        self._watcher.waiting("")

    def _wait(self, member: Member, ticket: str, deadline: float) -> Message | Lost:
        timeout = self._config.round_timeout
        while True:
            left = max(0.0, deadline - time.monotonic())
            if (reply := self._link.receive(ticket, min(left, 0.5))) is not None:
                return reply
            if left == 0:
                self._link.withdraw(ticket)
                return Lost(f"none within round-timeout = {timeout:g} s")
            text = f"waiting up to {timeout:g} s for the reply of {member.node}"
            # Under central privacy, a wait would tell that a slow device was sampled.
            self._watcher.waiting("" if self._central else text)

    def _read(self, name: str, reply: Message | Lost, base: Weights) -> Updates | Rejection:
        if isinstance(reply, Lost):
            return Rejection(name, f"{NO_REPLY}: {reply.cause}")
        if self._config.privacy.mode == "local" and reply.has_content():
            arrays = protocol.arrays_of(reply)
            reply.content = RecordDict({**arrays, protocol.METRICS: MetricRecord({COUNT_KEY: 1})})
        return read_reply(name, reply, self._layout, base)

    def _failed(self, member: Member, reason: str) -> None:
        # Under central privacy, who was sampled is a secret.
        if not self._central:
            self._watcher.trouble(str(member.node), reason)
            self._roll.forget(member.node)
