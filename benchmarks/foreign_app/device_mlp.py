"""The device-mlp workload as a plain Flower app, which imports nothing of fl-app."""

import functools
import gzip
import random
import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from torch import nn

CLIENTS, COHORT, BATCH, RATE = 1000, 100, 10, 0.05

client, server = ClientApp(), ServerApp()
torch.set_num_threads(1)


def mlp():
    return nn.Sequential(
        nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )


@functools.cache
def examples(folder):
    def read(name, offset):
        return torch.tensor(
            np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8, offset=offset)
        )

    images = read("train-images-idx3-ubyte.gz", 16).view(CLIENTS, -1, 784) / 255
    return images, read("train-labels-idx1-ubyte.gz", 8).view(CLIENTS, -1).long()


@client.query()
def partition(message, context):
    record = MetricRecord({"partition": context.node_config["partition-id"]})
    return Message(RecordDict({"node": record}), reply_to=message)


@client.train()
def train(message, context):
    own = context.node_config["partition-id"]
    images, labels = (tensor[own] for tensor in examples(message.content["config"]["data"]))
    model = mlp()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for inputs, targets in zip(images.split(BATCH), labels.split(BATCH), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(images)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


class SeededFedAvg(FedAvg):
    """Samples and sums by partition, since Flower's node ids and order of replies are random."""

    def __init__(self, nodes):
        super().__init__(fraction_evaluate=0)
        self.nodes = nodes

    def configure_train(self, server_round, arrays, config, grid):
        content = RecordDict({"arrays": arrays, "config": config})
        cohort = random.Random(server_round).sample(self.nodes, COHORT)
        return [Message(content, node, "train") for node in cohort]

    def aggregate_train(self, server_round, replies):
        replies = sorted(replies, key=lambda reply: self.nodes.index(reply.metadata.src_node_id))
        return super().aggregate_train(server_round, replies)


@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < CLIENTS:
        time.sleep(0.1)
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in nodes])
    replies = sorted(replies, key=lambda reply: reply.content["node"]["partition"])
    torch.manual_seed(0)
    ends = []
    result = SeededFedAvg([reply.metadata.src_node_id for reply in replies]).start(
        grid,
        ArrayRecord(mlp().state_dict()),
        context.run_config["rounds"],
        train_config=ConfigRecord({"data": context.run_config["data"]}),
        evaluate_fn=lambda *_: ends.append(time.perf_counter()),
    )
    weights = np.concatenate([array.ravel() for array in result.arrays.to_numpy_ndarrays()])
    np.savez(context.run_config["result"], weights=weights, seconds=np.diff(ends))
