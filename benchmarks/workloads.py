"""What is trained: Fashion-MNIST, for one local epoch of SGD a round, with no evaluation."""

from dataclasses import dataclass
from pathlib import Path

NETWORKS = Path(__file__).with_name("networks.py").resolve()
RATE = 0.05


@dataclass(frozen=True)
class Workload:
    model: str
    clients: int
    cohort: int
    batch: int
    rounds: int
    """Timed rounds: a few seconds' worth for pfl."""
    target: int = 2
    """How many times as fast as pfl we mean to be."""
    partition: str = "iid"
    examples: int | None = None
    """A client's mean number of examples, unless the clients share out the whole data set."""

    def settings(self):
        built_in = self.model in ("mlp", "cnn")
        return {
            "num-supernodes": self.clients,
            "fraction-train": self.cohort / self.clients,
            "evaluate-every": 10**6,
            "fraction-evaluate": 0,
            "task.name": "fashion-mnist",
            "task.model": self.model if built_in else f"{NETWORKS}:{self.model}",
            "task.partition": self.partition,
            "task.examples-per-client": self.examples or "",
            "train.batch-size": self.batch,
            "train.learning-rate": RATE,
        }

    def export(self, path):
        """Save the first model and every client's examples, so that a peer trains the same."""
        import networks
        import numpy as np
        import torch

        from fl_app.config import load_config
        from fl_app.tasks.catalogue import build_task
        from fl_app.tasks.examples import take
        from fl_app.tasks.task import Client

        task = build_task(load_config(self.settings()))
        own = [task.client_data(Client("", i, self.clients)).train for i in range(self.clients)]
        clients = [take(data, np.arange(len(data))) for data in own if len(data)]
        model = getattr(networks, self.model, task.model)()
        cohort = min(self.cohort, len(clients))
        torch.save((model, clients, cohort, self.batch, RATE), path)


WORKLOADS = {
    "device-mlp": Workload("mlp", 1000, 100, 10, rounds=30, target=3),
    "device-cnn": Workload("cnn", 1000, 100, 10, rounds=15, target=3),
    "silo-cnn": Workload("cnn", 10, 10, 64, rounds=4),
    "own-mlp": Workload("Perceptron", 500, 50, 20, rounds=30),
    "own-cnn": Workload("Convolutional", 500, 50, 20, rounds=5),
    "own-mlp-batchnorm": Workload("batch_norm_perceptron", 1000, 100, 16, rounds=20),
    "own-cnn-batchnorm": Workload("batch_norm_cnn", 1000, 40, 16, rounds=12),
    "own-cnn-groupnorm": Workload("group_norm_cnn", 1000, 40, 16, rounds=12),
    "own-cnn-wide": Workload("wide_cnn", 1000, 20, 16, rounds=10),
    "own-cnn-1d": Workload("signal_cnn", 1000, 100, 16, rounds=15),
    # Every client trains in every round, so that each simulator has the same work.
    "unequal-mlp": Workload("mlp", 100, 100, 10, rounds=30, partition="quantity", examples=60),
    "unequal-cnn": Workload("cnn", 100, 100, 10, rounds=15, partition="quantity", examples=60),
    "resnet-groupnorm": Workload("group_norm_resnet", 1000, 20, 20, rounds=6, target=1),
    "resnet-batchnorm": Workload("batch_norm_resnet", 1000, 20, 20, rounds=6, target=1),
    "lstm": Workload("Recurrent", 1000, 50, 20, rounds=10, target=1),
    "transformer": Workload("Transformer", 1000, 20, 20, rounds=8, target=1),
}
