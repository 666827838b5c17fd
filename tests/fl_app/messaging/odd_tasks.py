"""Users' tasks that go wrong on a device."""

import random

from torch import nn

from fl_app.tasks.images import Digits


class Indiscreet(Digits):
    def client_data(self, client):
        data = super().client_data(client)
        return Broken() if client.index == 1 else data


class Broken:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        raise ValueError("could not parse 'Jane Roe'")


class Frozen(Digits):
    def model(self):
        base = nn.Linear(64, 32, bias=False).requires_grad_(False)
        return nn.Sequential(nn.Flatten(), base, nn.Linear(32, 10))


class UnlikeBase(Frozen):
    def model(self):
        model = super().model()
        model[1].weight[3, 4] += random.SystemRandom().uniform(1, 1e6)
        return model
