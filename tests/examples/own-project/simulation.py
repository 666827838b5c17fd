"""A user's task, in a file with the name of one of our packages."""

import torch
from torch.utils.data import Dataset

from deploy import Tied
from fl_app import ClientData, Task

WORDS = 12


class Sentences(Dataset):
    """Three words, of which the first is the answer. Not a `TensorDataset`, on purpose."""

    def __init__(self, seed):
        self.words = torch.randint(WORDS, (40, 3), generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.words)

    def __getitem__(self, index):
        return self.words[index], int(self.words[index, 0])


class Words(Task):
    def model(self):
        return Tied(WORDS)

    def client_data(self, client):
        return ClientData(Sentences(client.index), Sentences(100 + client.index))


class Counting(Words):
    """Its step adds one to the bias, so a run shows exactly how many steps were taken."""

    def train_step(self, model, inputs, target, optimizer):
        model.out.bias.data += 1
        return torch.zeros(())
