"""Rounds that only move weights, as a plain Flower app."""

import random
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

server = ServerApp()
client = ClientApp()


@client.train()
def train(message: Message, _: Context) -> Message:
    state, shift = message.content.array_records["arrays"].to_torch_state_dict(), random.random()
    for tensor in state.values():
        tensor += shift
    content = {"arrays": ArrayRecord(state), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(dict(content)), reply_to=message)


def ask_eagerly(grid: Grid, messages: list[Message]) -> list[Message]:
    """`send_and_receive` without its sleeps of three seconds: the best that an app can do."""
    waiting, replies = set(grid.push_messages(messages)), []
    while waiting:
        time.sleep(0.1)
        replies += grid.pull_messages(waiting)
        waiting -= {reply.metadata.reply_to_message_id for reply in replies}
    return replies


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    devices, length = int(config["devices"]), int(config["megabytes"]) * 10**6 // 4 // 20 or 1
    if config["eager"]:
        grid.send_and_receive = lambda messages, timeout: ask_eagerly(grid, messages)

    def note(number: int, _: ArrayRecord) -> None:
        if number:
            with Path(str(config["log"])).open("a") as log:
                print(number, file=log)

    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=devices, min_available_nodes=devices)
    first = ArrayRecord({str(index): torch.rand(length) for index in range(20)})
    result = strategy.start(grid, first, int(config["rounds"]), evaluate_fn=note)
    assert len(result.train_metrics_clientapp) == config["rounds"]
