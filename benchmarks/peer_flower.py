"""An exported workload on stock Flower and Ray. It prints when each round ended.

python peer_flower.py WORKLOAD.pt ROUNDS
"""

import functools
import os
import sys
import time
from pathlib import Path

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg


@functools.cache
def load(path):
    return torch.load(path, weights_only=False, mmap=True)


def train(message, context):
    network, clients, _, batch, rate = load(message.content["config"]["workload"])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs, target = (tensor.to(device) for tensor in clients[context.node_config["partition-id"]])
    network.to(device).load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(network.parameters(), rate)
    for step in zip(inputs.split(batch), target.split(batch), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(step[0]), step[1]).backward()
        optimizer.step()
    reply = {"arrays": ArrayRecord(network.state_dict())}
    reply["metrics"] = MetricRecord({"num-examples": len(target)})
    return Message(RecordDict(reply), reply_to=message)


def main(path, rounds):
    # The session must come first: Flower would start a Ray that calls out.
    from simulation.ray_session import ray_session

    os.environ |= {"PYTHONPATH": str(Path(__file__).parent), "FLWR_TELEMETRY_ENABLED": "0"}
    import peer_flower  # By this name, Ray's workers import it and keep its cache.
    from flwr.simulation import run_simulation

    network, clients, cohort, *_ = load(path)
    client, server = ClientApp(), ServerApp()
    client.train()(peer_flower.train)

    def clock(number, arrays):
        if number:
            print("round ended", time.time(), flush=True)

    @server.main()
    def run(grid, context):
        FedAvg(cohort / len(clients), 0, cohort, min_available_nodes=len(clients)).start(
            grid,
            ArrayRecord(network.state_dict()),
            rounds,
            train_config=ConfigRecord({"workload": path}),
            evaluate_fn=clock,
        )

    with ray_session(lean=False):
        share = torch.cuda.device_count() / os.cpu_count()
        resources = {"client_resources": {"num_cpus": 1, "num_gpus": share}}
        run_simulation(server, client, len(clients), backend_config=resources)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
