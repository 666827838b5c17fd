"""Tasks with one parameter, θ, which starts at 1, so that every result has a closed form."""

import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

from fl_app import ClientData, Task


class Theta(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.theta = torch.nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, inputs):
        return self.theta * inputs


def examples(numbers):
    targets = torch.tensor(numbers, dtype=torch.float64).view(-1, 1)
    return TensorDataset(torch.ones_like(targets), targets)


class Quadratic(Task):
    """An example x has the loss (θ − x)² / 2. The metric `theta` shows θ in every round."""

    def load(self):
        self.numbers = json.loads(Path(self.config.task.data).read_text())

    def clients(self):
        return [f"client-{index}" for index in range(len(self.numbers))]

    def model(self):
        return Theta()

    def client_data(self, client):
        return examples(self.numbers[client.index])

    def server_data(self):
        return examples([0])

    def loss(self, output, target):
        return (output - target).square().mean() / 2

    def metrics(self, output, target):
        return {"theta": output.mean()}


class Linear(Quadratic):
    """An example x has the gradient x, wherever θ is."""

    def loss(self, output, target):
        return (output * target).mean()


class Sites(Quadratic):
    """The server has no test set, and clients hold out copies of their examples."""

    def server_data(self):
        return None

    def client_data(self, client):
        return ClientData(super().client_data(client), super().client_data(client))


class OwnStep(Quadratic):
    def train_step(self, model, inputs, target, optimizer):
        if (target == 13).any():
            raise ValueError("thirteen")
        if (target == 14).any():
            time.sleep(60)
        if (target == 15).any():
            os._exit(15)
        return super().train_step(model, inputs, target, optimizer)


class Counting(Theta):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros((), dtype=torch.float64))

    def forward(self, inputs):
        self.seen += len(inputs) * self.training
        return super().forward(inputs) + self.seen


class Remembering(Quadratic):
    """Its model keeps a statistic of its training data, as BatchNorm does."""

    def model(self):
        return Counting()


class Fussy(Sites):
    """Evaluation fails for a client that holds 13."""

    def metrics(self, output, target):
        if (target == 13).any():
            raise ValueError("thirteen")
        return super().metrics(output, target)


class Augmented(Quadratic):
    def client_data(self, client):
        return Jittered()


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.ones(1), torch.rand(1) + random.random() + np.random.rand()
