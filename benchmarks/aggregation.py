"""Times `aggregate_train` of our strategies beside stock Flower's, on the same replies.

    python benchmarks/aggregation.py [--size 100x1M] [--rule mean] [--repeats 5]

Reading and checking the replies, and encoding the result, are inside the timing on both sides.
"""

import argparse
import logging
import os
import statistics
import time

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as stock
from flwr.supercore.task_identity import TaskIdentity

import strategies

SIZES = {"100x1M": (100, 1_000_000), "20x25M": (20, 25_000_000)}
TARGETS = {"mean": 2, "trimmed-mean": 5, "median": 5, "multi-krum": 5}
# Each tensor's share of the parameters: four layers' weights, with their biases.
SHARES = (0.499, 0.001, 0.299, 0.001, 0.149, 0.001, 0.049, 0.001)


class Roster:
    """As much of a `Grid` as `configure_train` uses."""

    def __init__(self, clients):
        self.clients = clients

    def get_node_ids(self):
        return range(2, self.clients + 2)


def contenders(rule, clients):
    """Ours and Flower's, set to compute the same thing."""
    attackers = clients // 5
    return {
        "mean": (strategies.FedAvg(), stock.FedAvg()),
        "trimmed-mean": (strategies.TrimmedMean(trim=0.2), stock.FedTrimmedAvg(beta=0.2)),
        "median": (strategies.Median(), stock.FedMedian()),
        "multi-krum": (
            strategies.MultiKrum(attackers),
            stock.MultiKrum(num_malicious_nodes=attackers, num_nodes_to_select=clients - attackers),
        ),
    }[rule]


def make_round(clients, parameters):
    """A global model, and each client's trained one. The last fifth stray three times as far."""
    random = np.random.default_rng(0)

    def draw(size, scale):
        return (random.random(size, dtype=np.float32) - 0.5) * scale

    model = [draw(round(share * parameters), 0.1) for share in SHARES]
    scales = [0.01 if client < clients - clients // 5 else 0.03 for client in range(clients)]
    trained = [ArrayRecord([t + draw(len(t), scale) for t in model]) for scale in scales]
    return ArrayRecord(model), trained


def make_replies(trained):
    """New messages around the same bytes, since some of Flower's strategies empty theirs."""
    replies = []
    for node, arrays in zip(Roster(len(trained)).get_node_ids(), trained, strict=True):
        metrics = MetricRecord({"num-examples": 60, "train-loss": 0.5})
        content = RecordDict({"arrays": ArrayRecord(dict(arrays)), "metrics": metrics})
        replies.append(Message(content, reply_to=Message(RecordDict(), node, "train")))
    return replies


def race(pair, model, trained, repeats):
    """Each strategy's median wall and CPU seconds, taken in turns. Their results must agree."""
    times, results = [[], []], [None, None]
    for _ in range(repeats):
        for side, strategy in enumerate(pair):
            replies = make_replies(trained)
            strategy.configure_train(1, model, ConfigRecord(), Roster(len(replies)))
            time.sleep(0.2)  # The other side's BLAS threads spin for a while after their work.
            wall, cpu = time.perf_counter(), time.process_time()
            results[side], _ = strategy.aggregate_train(1, replies)
            times[side].append((time.perf_counter() - wall, time.process_time() - cpu))
    for ours, theirs in zip(*(result.to_numpy_ndarrays() for result in results), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    return [[statistics.median(column) for column in zip(*side, strict=True)] for side in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", action="append", choices=SIZES)
    parser.add_argument("--rule", action="append", choices=TARGETS)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    logging.getLogger("flwr").setLevel(logging.ERROR)
    print("| Replies | Rule | Flower, s | Ours, s | Ratio | Ratio of CPU time | Target |")
    print("|---|---|---|---|---|---|---|")
    for size in options.size or SIZES:
        model, trained = make_round(*SIZES[size])
        for rule in options.rule or TARGETS:
            ours, theirs = race(contenders(rule, len(trained)), model, trained, options.repeats)
            print(
                f"| {size} | {rule} | {theirs[0]:.3f} | {ours[0]:.3f} | {theirs[0] / ours[0]:.1f} "
                f"| {theirs[1] / ours[1]:.1f} | {TARGETS[rule]} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
