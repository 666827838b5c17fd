"""A ClientApp that shows what its runtime gives it."""

import json
import time

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from strategies import local_step


def answer(message, **facts):
    return Message(
        RecordDict({"facts": ConfigRecord({"json": json.dumps(facts)})}), reply_to=message
    )


def stamp(message, context, call_next):
    reply = call_next(message, context)
    if reply.has_content():
        reply.content["mod"] = ConfigRecord({"saw": message.metadata.message_type})
    return reply


app = ClientApp(mods=[stamp])


@app.query()
def identify(message, context):
    return answer(
        message,
        node_config=dict(context.node_config),
        rate=context.run_config["nested.rate"],
        own_ids=[context.node_id, context.run_id],
    )


@app.query("count")
def count(message, context):
    record = context.state.setdefault("count", ConfigRecord({"calls": 0}))
    record["calls"] += 1
    if message.content["order"]["fail"]:
        raise ValueError("told to fail")
    return answer(message, calls=record["calls"])


@app.query("sleep")
def sleep(message, context):
    time.sleep(message.content["order"]["seconds"])
    return answer(message)


@app.train()
def train(message, context):
    partition = context.node_config["partition-id"]
    (weights,) = message.content.pop("arrays").to_numpy_ndarrays()
    arrays = ArrayRecord([local_step(weights, partition)])
    metrics = MetricRecord({"num-examples": 1 + 2 * partition})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
