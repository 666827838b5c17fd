"""SCAFFOLD's control variates (Karimireddy et al. 2020, option II)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from strategies.stage import Stage


@dataclass(frozen=True)
class Scaffold:
    """The local schedule, from which both sides derive the change in a client's variate.

    That change follows from the client's update and count, so it is never sent.
    """

    epochs: int
    batch_size: int
    learning_rate: float

    def __post_init__(self) -> None:
        if not (self.epochs >= 1 and self.batch_size >= 1 and self.learning_rate > 0):
            raise ValueError("epochs and batch_size must be at least 1, and learning_rate above 0")

    def inverse_distance(self, count: float) -> float:
        """One over a client's number of steps times its learning rate."""
        return 1 / (self.epochs * math.ceil(count / self.batch_size) * self.learning_rate)

    def client_variate(self, correction: Tensor, update: Tensor, count: float) -> Tensor:
        """A client's next `c_i`, after it trained with `correction`, which is `c − c_i`."""
        return (update * -self.inverse_distance(count)).sub_(correction)


class ServerControl(Stage):
    """The server's variate `c`: the mean of all the clients' variates."""

    def __init__(self, schedule: Scaffold) -> None:
        self.schedule = schedule

    def variate(self, size: int, dtype: torch.dtype) -> Tensor:
        """`c`, flat over the trained parameters."""
        return self.state["c"] if self.state else torch.zeros(size, dtype=dtype)

    def advance(self, scaled_sum: Tensor, voters: int, population: int) -> None:
        """Take in a round's sum of updates, each times its `inverse_distance`."""
        variate = self.variate(len(scaled_sum), scaled_sum.dtype).to(scaled_sum.device)
        self.state = {"c": variate - (voters * variate + scaled_sum) / population}
