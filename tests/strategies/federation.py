"""Stock Flower replies, and a `Grid` whose nodes are functions in this process."""

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from hypothesis import HealthCheck, settings

FIRST_NODE = 2
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)


def record(model):
    """An `ArrayRecord` from a dictionary of arrays, or from numbers for one float32 tensor `w`."""
    if isinstance(model, ArrayRecord):
        return model
    if not isinstance(model, dict):
        model = {"w": np.atleast_1d(np.asarray(model, np.float32))}
    return ArrayRecord(
        {name: a if isinstance(a, Array) else Array(np.asarray(a)) for name, a in model.items()}
    )


def numbers(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def content(count, model, **metrics):
    metrics = MetricRecord({"num-examples": count, **metrics})
    return RecordDict({"arrays": record(model), "metrics": metrics})


def reply(node, body):
    return Message(body, reply_to=Message(RecordDict(), node, "train"))


def replies(*clients):
    """A reply from each `(count, model)`, `RecordDict` or `Error`, on consecutive nodes."""
    bodies = (c if isinstance(c, RecordDict | Error) else content(*c) for c in clients)
    return [reply(node, body) for node, body in enumerate(bodies, FIRST_NODE)]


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
