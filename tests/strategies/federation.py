"""Rounds on a `Grid` whose nodes are functions in this process."""

import numpy as np
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from hypothesis import HealthCheck, settings

from tests.strategies.messages import FIRST_NODE, content, numbers, record

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)


def one_round(strategy, base, messages, nodes=None):
    """The model after a round from `base`, as a dictionary of arrays."""
    grid = LocalGrid([None] * (nodes or max(len(messages), 2)))
    strategy.configure_train(1, record(base), ConfigRecord(), grid)
    arrays, _ = strategy.aggregate_train(1, messages)
    return numbers(arrays)


def quadratic(optimum, count=10, rate=0.5):
    """A node that takes one gradient step on |w − optimum|²/2, or evaluates that loss."""

    def answer(message):
        w = message.content["arrays"]["w"].numpy()
        loss = float(np.sum((w - optimum) ** 2) / 2)
        if message.metadata.message_type == "evaluate":
            return RecordDict({"metrics": MetricRecord({"num-examples": count, "loss": loss})})
        return content(count, w - rate * (w - optimum), loss=loss)

    return answer


class LocalGrid(Grid):
    """Each node is a function from a message to the body of its reply, or to None for silence."""

    def __init__(self, nodes):
        self.nodes = dict(enumerate(nodes, FIRST_NODE))
        self.sent = []

    def get_node_ids(self):
        return list(self.nodes)

    def send_and_receive(self, messages, *, timeout=None):
        messages = list(messages)
        self.sent.append(messages)
        bodies = [(self.nodes[m.metadata.dst_node_id](m), m) for m in messages]
        return [Message(body, reply_to=message) for body, message in bodies if body is not None]

    # `Strategy.start` calls none of these.
    run = set_run = create_message = push_messages = pull_messages = None
