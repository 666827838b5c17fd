"""Replies as stock Flower clients send them."""

import numpy as np
from flwr.app import Array, ArrayRecord, Error, Message, MetricRecord, RecordDict

FIRST_NODE = 2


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
