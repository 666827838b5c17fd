"""A user's models, in a file with the name of one of our packages."""

import torch
from torch import nn


class Tied(nn.Module):
    """Embeddings that are also the output layer, around a frozen layer, BatchNorm and dropout."""

    def __init__(self, words=12):
        super().__init__()
        self.embedding = nn.Embedding(words, 16)
        self.frozen = nn.Linear(48, 32).requires_grad_(False)
        self.middle = nn.Sequential(nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 16))
        self.out = nn.Linear(16, words)
        self.out.weight = self.embedding.weight

    def forward(self, words):
        return self.out(self.middle(self.frozen(self.embedding(words).flatten(1))))


def float16():
    return Tied().half()


def bfloat16():
    return Tied().to(torch.bfloat16)
