"""Models for 28×28 grey images, written as users write them. fl-app knows none of them."""

import torch
import torch.nn.functional as F
from torch import nn


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(784, 256), nn.Linear(256, 64)
        self.dropout, self.out = nn.Dropout(0.2), nn.Linear(64, 10)

    def forward(self, x):
        x = self.dropout(F.gelu(self.first(x.view(x.size(0), -1))))
        return self.out(torch.tanh(self.second(x)))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
        self.hidden, self.out = nn.Linear(32 * 7 * 7, 128), nn.Linear(128, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.first(x)), 2)
        x = F.max_pool2d(F.relu(self.second(x)), 2)
        return self.out(F.relu(self.hidden(torch.flatten(x, 1))))


def batch_norm_perceptron():
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(128, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10)),
    )


def two_convolutions(first, second, norm, *head):
    return nn.Sequential(
        *(nn.Conv2d(1, first, 5), norm(first), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(first, second, 5), norm(second), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), *head),
    )


def batch_norm_cnn():
    return two_convolutions(16, 32, nn.BatchNorm2d, nn.Linear(512, 10))


def group_norm_cnn():
    return two_convolutions(16, 32, four_groups, nn.Linear(512, 10))


def wide_cnn():
    head = nn.Linear(1024, 512), nn.ReLU(), nn.Linear(512, 10)
    return two_convolutions(32, 64, nn.Identity, *head)


def signal_cnn():
    """Takes an image's rows as the channels of a signal."""
    return nn.Sequential(
        *(nn.Flatten(1, 2), nn.Conv1d(28, 32, 5), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(32, 32, 3)),
        *(nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


def four_groups(channels):
    return nn.GroupNorm(4, channels)


class Block(nn.Module):
    def __init__(self, before, after, norm):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *(nn.Conv2d(before, after, 3, stride, 1, bias=False), norm(after), nn.ReLU()),
            *(nn.Conv2d(after, after, 3, 1, 1, bias=False), norm(after)),
        )
        self.skip = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


def resnet(norm):
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), norm(16), nn.ReLU()),
        *(Block(16, 16, norm), Block(16, 32, norm), Block(32, 64, norm)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
    )


def group_norm_resnet():
    return resnet(four_groups)


def batch_norm_resnet():
    return resnet(nn.BatchNorm2d)


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(28, 128, batch_first=True), nn.Linear(128, 10)

    def forward(self, x):
        return self.out(self.lstm(x[:, 0])[0][:, -1])


class Transformer(nn.Module):
    """Takes an image's rows as its tokens."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Linear(28, 64), nn.Linear(64, 10)
        self.places = nn.Parameter(0.02 * torch.randn(28, 64))
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2
        )

    def forward(self, x):
        return self.out(self.encoder(self.embed(x[:, 0]) + self.places).mean(1))
