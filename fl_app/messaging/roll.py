"""Which nodes are ready to train, and the bounded wait until enough of them are."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from flwr.app import Message

from fl_app.errors import UserError
from fl_app.messaging.link import Link, Lost, Node
from fl_app.messaging.protocol import Greeting
from fl_app.messaging.refusal import CANNOT_JOIN, Refusal
from strategies.reasons import printable
from strategies.updates import name_order

GRACE_SECONDS = 20.0
"""How long a run's first round waits for absent devices, when enough others are there."""
_PROMPT_SECONDS = 0.5
_LONGEST_RETRY = 30.0


class Watcher(Protocol):
    """Whoever shows a run to its operator."""

    def waiting(self, text: str) -> None:
        """Called at least twice a second during a wait, and with no text after it. It may raise."""

    def trouble(self, node: str, text: str) -> None:
        """A node failed, or did not answer."""


@dataclass(frozen=True)
class Member:
    """A node that has answered a hello."""

    node: Node
    name: str
    examples: int | None


@dataclass(frozen=True)
class _Refused:
    reason: str
    times: int
    retry_at: float


class Roll:
    """Greets each node that comes online. A slow greeting never holds up a round but the first."""

    def __init__(self, link: Link, greet: Callable[[Node], str], watcher: Watcher) -> None:
        self._link, self._greet, self._watcher = link, greet, watcher
        self._members: dict[Node, Member] = {}
        self._greeted: dict[Node, str] = {}
        self._refused: dict[Node, _Refused] = {}
        self._cut_short: Counter[int] = Counter()
        """By node id, the hellos that ended in a restart, as when its data exceeds its memory."""
        self._first = True

    def gather(self, expected: int, needed: int, timeout: float) -> list[Member]:
        """The members in name order, once there are `needed`; at first, all if they come soon.

        Raises:
            UserError: after `timeout`, or as soon as too many nodes have refused twice.
        """
        started = time.monotonic()
        while True:
            self._update()
            ready, waited = len(self._members), time.monotonic() - started
            unwilling = sum(refused.times > 1 for refused in self._refused.values())
            loading = any(
                node not in self._refused and self._cut_short[node.id] < 2 for node in self._greeted
            )
            patience = min(timeout, math.inf if loading else GRACE_SECONDS) if self._first else 0
            if ready >= needed and (ready + unwilling >= expected or waited >= patience):
                self._first = False
                self._watcher.waiting("")
                return sorted(self._members.values(), key=lambda member: name_order(member.name))
            count = f"{ready} of {expected} devices ready ({needed} needed)"
            if unwilling > max(expected, len(self._link.nodes())) - needed:
                raise UserError(f"{count}{self._reasons()}")
            if waited >= timeout:
                raise UserError(f"after wait-timeout = {timeout:g} s, {count}{self._reasons()}")
            limit = patience if ready >= needed else timeout
            self._watcher.waiting(f"waiting up to {limit:g} s: {count}")
            time.sleep(0.05)

    def forget(self, node: Node) -> None:
        """Leave a node out until it has answered another hello."""
        self._members.pop(node, None)

    def _update(self) -> None:
        online, now = set(self._link.nodes()), time.monotonic()
        for node in self._greeted.keys() - online:
            self._part_with(node, self._greeted.pop(node))
        self._members = {node: m for node, m in self._members.items() if node in online}
        self._refused = {node: r for node, r in self._refused.items() if node in online}
        prompt = now
        for node in online - self._members.keys() - self._greeted.keys():
            if node not in self._refused:
                prompt = now + _PROMPT_SECONDS
            elif now < self._refused[node].retry_at:
                continue
            self._greeted[node] = self._greet(node)
        for node, ticket in list(self._greeted.items()):
            reply = self._link.receive(ticket, max(0.0, prompt - time.monotonic()))
            if reply is None:
                continue
            del self._greeted[node]
            try:
                self._members[node] = self._member(node, reply)
                self._refused.pop(node, None)
            except Refusal as refusal:
                self._note(node, printable(str(refusal)))

    def _part_with(self, node: Node, ticket: str) -> None:
        """End the hello of a node that has gone. It may have said why."""
        self._cut_short[node.id] += 1
        if (reply := self._link.receive(ticket, 0)) is None:
            self._link.withdraw(ticket)
        elif not isinstance(reply, Lost) and reply.has_error():
            self._note(node, printable(reply.error.reason or "no reason was given"))

    def _member(self, node: Node, reply: Message | Lost) -> Member:
        if isinstance(reply, Lost):
            raise Refusal(reply.cause)
        if reply.has_error():
            raise Refusal(reply.error.reason or "no reason was given")
        greeting = Greeting.of(reply)
        # Only the task knows what a simulated client is called. A real device cannot pick a name.
        name = node.name if node.name and node.partition is None else greeting.name
        if any(member.name == name for member in self._members.values()):
            raise Refusal(f"another node already is {name}")
        return Member(node, name, greeting.examples)

    def _note(self, node: Node, reason: str) -> None:
        times = self._refused[node].times + 1 if node in self._refused else 1
        pause = min(2.0 ** min(times - 1, 10), _LONGEST_RETRY)
        self._refused[node] = _Refused(reason, times, time.monotonic() + pause)
        self._watcher.trouble(str(node), f"{CANNOT_JOIN}: {reason}")

    def _reasons(self) -> str:
        nodes: dict[str, list[str]] = {}
        for node, refused in self._refused.items():
            nodes.setdefault(refused.reason, []).append(str(node))
        return "".join(f"; {', '.join(sorted(names))}: {why}" for why, names in nodes.items())
