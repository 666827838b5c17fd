"""An exported workload on pfl, in pfl's own environment. It prints when each round ended.

python peer_pfl.py WORKLOAD.pt ROUNDS
"""

import os
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import get_default_device
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel


class Classifier(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def loss(self, inputs, target):
        return torch.nn.functional.cross_entropy(self.network(inputs), target)

    def metrics(self, inputs, target):
        return {"examples": Weighted(len(target), 1)}


class Clock(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if os.environ.get("RANK", "0") == "0":
            print("round ended", time.time(), flush=True)
        return False, Metrics()


def main(path, rounds):
    network, clients, cohort, batch, rate = torch.load(
        path, get_default_device(), weights_only=False
    )
    np.random.seed(0)  # The processes must agree on each cohort.
    sizes = {client: len(target) for client, (_, target) in enumerate(clients)}
    unequal = len(set(sizes.values())) > 1
    data = FederatedDataset(
        lambda client: Dataset(clients[client]),
        get_user_sampler("minimize_reuse", list(sizes)),
        # With the sizes, pfl balances its processes' loads.
        user_id_to_weight=sizes if unequal else None,
    )
    module = Classifier(network)
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=10**6,
            train_cohort_size=cohort,
            val_cohort_size=0,
        ),
        SimulatedBackend(data, data, [WeightByDatapoints()] if unequal else []),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=rate, local_batch_size=batch),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Clock()],
        send_metrics_to_platform=False,
    )
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
