"""Fit y = 3x + 1 in NumPy, while one client lies. Try `--run-config trim=0` to see it win."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from strategies import TrimmedMean

client, server = ClientApp(), ServerApp()


@client.train()
def train(message, context):
    partition = context.node_config["partition-id"]
    x = np.random.default_rng(partition).normal(size=100)
    inputs, y = np.stack([x, np.ones_like(x)], axis=1), 3 * x + 1
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    weights = weights - 0.5 * inputs.T @ (inputs @ weights - y) / len(y)
    if partition == 0:
        weights = np.full(2, 1000.0)
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    strategy = TrimmedMean(trim=context.run_config["trim"], fraction_evaluate=0)
    result = strategy.start(grid, ArrayRecord([np.zeros(2)]), context.run_config["rounds"])
    slope, intercept = result.arrays.to_numpy_ndarrays()[0]
    print(f"y = {slope:.2f}x + {intercept:.2f}")
