"""The contract between a round and a trainer."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.data import Dataset

from fl_app.config.schema import TrainConfig
from fl_app.errors import ConfigError
from fl_app.tasks.examples import Rows
from strategies import randomness
from strategies.layout import Weights
from strategies.updates import Rejection, Updates


@dataclass(frozen=True)
class Job:
    """One client's training in one round. It has at least one batch, and no batch is empty."""

    name: str
    data: Dataset[Any]
    count: int
    """The number of examples in `data`."""
    batches: Sequence[Rows]
    """The rows of `data` in each step, over all epochs."""
    key: tuple[object, ...]
    """The key of this job's randomness, such as dropout's."""
    correction: Tensor | None = None
    """SCAFFOLD's `c - c_i`, flat over the trained parameters. After each step, and outside the
    optimiser's momentum, the parameters move by `-learning_rate * correction`."""
    noise_multiplier: float | None = None
    """Under `record` privacy, this client's noise. Its batches are then drawn by the trainer."""


class Trainer(Protocol):
    """Trains clients from the same global weights."""

    @property
    def width(self) -> int:
        """How many clients it likes to be given at once."""

    def train(self, weights: Weights, jobs: Sequence[Job]) -> Iterator[Updates | Rejection]:
        """Yield every job's update, or why it failed, in an order that the jobs alone fix.

        A batch is valid until the next is asked for: a trainer may reuse its memory. A sender's
        loss is the mean over its steps of the task's loss, without FedProx's term.
        """


def shuffled_batches(
    count: int, train: TrainConfig, key: tuple[object, ...], *, lone_example: bool = True
) -> list[Rows]:
    """Each epoch's shuffle, cut into batches.

    Without `lone_example`, a last batch of one joins the batch before it: BatchNorm needs two.
    """
    cuts = [*range(0, count, train.batch_size), count]
    if not lone_example and len(cuts) > 2 and count - cuts[-2] == 1:
        del cuts[-2]
    orders = (randomness.permutation(count, "order", *key, epoch) for epoch in range(train.epochs))
    return [order[start:stop] for order in orders for start, stop in itertools.pairwise(cuts)]


def training_device(train: TrainConfig) -> torch.device:
    """The device that `train.device` asks for."""
    if train.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if train.device == "cuda":
        raise ConfigError("train.device = cuda: torch finds no GPU here; use auto or cpu")
    return torch.device("cpu")
