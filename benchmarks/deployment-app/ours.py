"""The same rounds as a task. Each client shifts every weight, so no two uploads share a piece."""

import random
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fl_app import Client, Task


class Of0(Task):
    megabytes = 0

    def model(self) -> nn.Module:
        length = self.megabytes * 10**6 // 4 // 20 or 1
        return nn.ParameterList(torch.rand(length) for _ in range(20))

    def client_data(self, client: Client) -> TensorDataset:
        return TensorDataset(torch.zeros(1, 1), torch.zeros(1))

    @torch.no_grad()
    def train_step(self, model: nn.Module, inputs: Any, target: Tensor, optimizer: Any) -> Tensor:
        shift = random.SystemRandom().random()
        for tensor in model.parameters():
            tensor += shift
        return torch.zeros(())


class Of45(Of0):
    megabytes = 45


class Of600(Of0):
    megabytes = 600
