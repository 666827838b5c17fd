"""A user's task: the digits, at a pace that a test sets while the run goes on."""

import torch

from fl_app.tasks.images import Digits

from .deploy import dawdle


class Paced(Digits):
    def client_data(self, client):
        self.client = client.name
        dawdle(f"{client.name}-loading")
        return super().client_data(client)

    def loss(self, output, target):
        if torch.is_grad_enabled() and hasattr(self, "client"):
            dawdle(self.client)
        return super().loss(output, target)
