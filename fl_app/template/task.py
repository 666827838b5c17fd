"""The task: a model, and each client's data. As it stands, it tells a disc from a ring."""

import zlib

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fl_app import Client, ClientData, Task


class MyTask(Task):
    """To change more, override `loss`, `metrics`, `train_step` or `server_data`."""

    def model(self) -> nn.Module:
        return nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))

    def client_data(self, client: Client) -> ClientData:
        """Return any torch data sets of `(input, target)` pairs.

        On a device, read all that is at `self.config.task.data`. In a simulation, read part
        `client.index` of `client.count`. This makes up points instead, off centre for each client.
        """
        random = torch.Generator().manual_seed(zlib.crc32(client.name.encode()))
        points = torch.randn(250, 2, generator=random) + torch.randn(2, generator=random) / 2
        labels = (points.norm(dim=1) > 1.3).long()
        return ClientData(
            train=TensorDataset(points[:200], labels[:200]),
            test=TensorDataset(points[200:], labels[200:]),
        )
