"""Small tasks, models and jobs for comparing trainers."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from fl_app.config import load_config
from fl_app.tasks import models
from fl_app.tasks.examples import subset
from fl_app.tasks.task import Task
from fl_app.training.jobs import Job, shuffled_batches
from fl_app.training.per_client import PerClientTrainer
from simulation.cohort import choose_trainer
from strategies.layout import Layout
from strategies.updates import Rejection

SIZES = (23, 2, 10, 37, 10, 16)


class Given(Task):
    def model(self):
        raise NotImplementedError

    def client_data(self, client):
        raise NotImplementedError


def examples(shape, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    target = torch.randint(4, (sum(SIZES),), generator=generator)
    if dtype is torch.int64:
        return TensorDataset(torch.randint(11, (len(target), *shape), generator=generator), target)
    inputs = torch.randn(len(target), *shape, generator=generator)
    return TensorDataset(inputs.to(dtype), target)


class Rig:
    """A model with clients of unequal size. In float64, trainers must agree almost exactly."""

    def __init__(self, build, data, settings=(), *, task=Given, dtype=torch.float64, sizes=SIZES):
        torch.manual_seed(0)
        self.model = build().to(dtype)
        self.task = task(load_config({"train.epochs": 2, "train.batch-size": 5, **dict(settings)}))
        self.layout = Layout.of_module(self.model)
        self.weights = {n: t.clone() for n, t in self.layout.tensors(self.model).items()}
        data = examples(data, dtype) if isinstance(data, tuple) else data
        train, self.jobs = self.task.config.train, []
        for number, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
            name = f"client-{number}"
            batches = shuffled_batches(len(rows), train, (name,), lone_example=False)
            self.jobs.append(Job(name, subset(data, rows), len(rows), batches, (name,)))

    def choose(self):
        return choose_trainer(self.task, self.model, self.layout, self.jobs[0])

    def run(self, trainer, jobs=None):
        """Each client's update and loss, or the reason why it has none."""
        found = {}
        for result in trainer.train(self.weights, jobs or self.jobs):
            if isinstance(result, Rejection):
                found[result.client] = result.reason
                continue
            shares = torch.arange(1.0, len(result) + 1, dtype=self.layout.dtype)
            total = result.matrix.weighted_sum(shares)
            torch.testing.assert_close(total, shares @ result.values, equal_nan=True)
            norms = result.values.double().norm(dim=1)
            torch.testing.assert_close(
                result.matrix.norms(), norms, rtol=1e-5, atol=0, equal_nan=True
            )
            for sender, row in zip(result.senders, result.values, strict=True):
                found[sender.name] = row.clone(), sender.loss, sender.count
        return found

    def reference(self):
        return self.run(PerClientTrainer(self.task, self.model, self.layout))

    def check(self, trainer, tolerance=1e-9):
        found, expected = self.run(trainer), self.reference()
        assert found.keys() == expected.keys()
        for name, (update, loss, count) in expected.items():
            assert update.norm() > 0
            assert (found[name][0] - update).norm() <= tolerance * update.norm()
            assert abs(found[name][1] - loss) <= 1e-5 * loss
            assert found[name][2] == count


class Functional(nn.Module):
    """The network of PyTorch's MNIST example, written as its users write it."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 20, 3)
        self.hidden, self.out, self.dropout = nn.Linear(80, 12), nn.Linear(12, 4), dropout

    def forward(self, x):
        x = F.relu(self.second(F.relu(self.first(x))))
        x = F.dropout2d(F.max_pool2d(x, 2), self.dropout, self.training)
        x = F.relu(self.hidden(x.view(x.size(0), -1)), inplace=True)
        return F.log_softmax(self.out(F.dropout(x, self.dropout, self.training)), dim=1)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.out(self.second(self.first(x).tanh()).tanh())


class Residual(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.stem = nn.Conv2d(2, 4, 3, padding=1)
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), norm, nn.ReLU())
        self.out = nn.Linear(4, 4)

    def forward(self, x):
        x = self.stem(x)
        return self.out((x + self.block(x)).mean((2, 3)))


class Words(nn.Module):
    def __init__(self, recurrent=False):
        super().__init__()
        self.embedding, self.out = nn.Embedding(11, 6, padding_idx=0), nn.Linear(6, 4)
        self.lstm = nn.LSTM(6, 6, batch_first=True) if recurrent else None

    def forward(self, x):
        x = self.embedding(x)
        return self.out((self.lstm(x)[0] if self.lstm else x).mean(1))


def frozen(build, *names):
    def built():
        model = build()
        for name in names:
            model.get_parameter(name).requires_grad_(False)
        return model

    return built


def mlp():
    return models.build("mlp", (300,), 4)


def lenet():
    return models.build("cnn", (1, 16, 16), 4)


def odd_convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, (3, 2), padding=(2, 1)), nn.MaxPool2d(2), nn.Tanh()),
        *(nn.Conv2d(4, 6, 3, padding="same", bias=False), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 18, 2, stride=2, padding=2, groups=2), nn.GELU(), nn.AvgPool2d(2, 1)),
        *(nn.Conv2d(18, 3, 2, dilation=2, padding=2), nn.MaxPool2d(3), nn.Flatten()),
        nn.Linear(3, 4),
    )


def norms():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.LeakyReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(4, 6, 2), nn.GroupNorm(6, 6, affine=False), nn.LeakyReLU(-0.5)),
        *(nn.MaxPool2d(2, ceil_mode=True), nn.Flatten(), nn.LayerNorm(24, bias=False)),
        *(nn.Linear(24, 8), nn.LayerNorm(8), nn.Linear(8, 4)),
    )


def batch_norms(tracked=True):
    return nn.Sequential(
        *(nn.BatchNorm2d(2), nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4, momentum=0.3), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 8), nn.BatchNorm1d(8, 0.1, affine=False)),
        *(nn.Tanh(), nn.BatchNorm1d(8, 0.1, track_running_stats=tracked), nn.Linear(8, 4)),
    )


class FixedStatistics(nn.BatchNorm1d):
    """As in fine-tuning: it never learns its statistics."""

    def train(self, mode=True):
        return super().train(False)


class Signals(nn.Module):
    """Takes its channels last, as a time series usually has them."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv1d(3, 6, 4, stride=2, padding=2), nn.ReLU(), nn.MaxPool1d(2)),
            *(nn.Conv1d(6, 8, 3, padding="same", dilation=2, groups=2), FixedStatistics(8)),
            *(nn.GroupNorm(2, 8), nn.AvgPool1d(2, 1)),
        )
        self.out = nn.Linear(8, 4)

    def forward(self, x):
        return self.out(self.body(x.transpose(1, 2)).permute(0, 2, 1).mean(dim=1))


CHAINS = {
    "norms": (norms, (2, 9, 9)),
    "batch norms": (batch_norms, (2, 8, 8)),
    "untracked batch norm": (
        frozen(lambda: batch_norms(False), "0.weight", "0.bias", "2.bias"),
        (2, 8, 8),
    ),
    "signals": (Signals, (20, 3)),
    "logistic": (lambda: models.build("logistic", (2, 3), 4), (2, 3)),
    "mlp": (mlp, (300,)),
    "lenet": (lenet, (1, 16, 16)),
    "padded lenet": (lambda: models.build("cnn", (1, 8, 8), 4), (1, 8, 8)),
    "functional": (Functional, (1, 9, 9)),
    "odd convolutions": (odd_convolutions, (3, 13, 11)),
    "frozen base": (frozen(lenet, "0.weight", "0.bias", "3.weight", "3.bias"), (1, 16, 16)),
    "frozen middle": (frozen(lenet, "0.bias", "3.weight", "9.weight"), (1, 16, 16)),
}
OTHERS = {
    "tied": (Tied, (6,)),
    "batch norm": (lambda: Residual(nn.BatchNorm2d(4)), (2, 5, 5)),
    "group norm": (lambda: Residual(nn.GroupNorm(2, 4)), (2, 5, 5)),
    "embedding": (Words, examples((7,), torch.int64)),
}
