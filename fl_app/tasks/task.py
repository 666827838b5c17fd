"""The interface of a task: a model, each client's data, a loss and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from fl_app.config import RunConfig

DEFAULT_CLIENTS = 20


@dataclass(frozen=True)
class Client:
    """Whose data is wanted."""

    name: str
    index: int | None = None
    """Its place among `count` simulated clients. None on a device, whose data is all its own."""
    count: int | None = None


@dataclass(frozen=True)
class ClientData:
    """A client's examples. Each item of a data set is `(input, target)`."""

    train: Dataset[Any]
    test: Dataset[Any] | None = None


class Task(ABC):
    """What is learned. A subclass needs `model` and `client_data`; the rest suits a classifier.

    The constructor must not read data: it also runs on a server that has none.
    """

    classes: Sequence[str] | None = None
    """The names of the labels, if targets are class numbers."""
    input_shape: tuple[int, ...] | None = None
    """The shape of one input, from which layers such as `nn.LazyLinear` take their sizes."""
    example_bytes: int | None = None
    """The size of one raw example, for the report. By default, that of its tensors."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config

    @abstractmethod
    def model(self) -> nn.Module:
        """A new model. It is built under the run's seed, so every process builds the same one."""

    @abstractmethod
    def client_data(self, client: Client) -> ClientData | Dataset[Any]:
        """One client's examples; a bare data set is all for training."""

    def server_data(self) -> Dataset[Any] | None:
        """The server's own test set, if it has one."""
        return None

    def load(self) -> None:  # noqa: B027
        """Read what all clients share. A simulation calls it once, before it shares the task."""

    def clients(self) -> Sequence[str]:
        """The names of the simulated clients, in `strategies.updates.name_order`."""
        return NumberedClients(self.config.num_supernodes or DEFAULT_CLIENTS)

    def loss(self, output: Any, target: Tensor) -> Tensor:
        """The mean loss of a batch."""
        return F.cross_entropy(output, target)

    def metrics(self, output: Any, target: Tensor) -> Mapping[str, Tensor | float]:
        """Scores beside the loss, each a mean over the batch."""
        if target.is_floating_point() or output.ndim != target.ndim + 1:
            return {}
        return {"accuracy": (output.argmax(1) == target).float().mean()}

    def train_step(
        self, model: nn.Module, inputs: Any, target: Tensor, optimizer: Optimizer
    ) -> Tensor:
        """Take one step on a batch, and return its loss."""
        optimizer.zero_grad()
        loss = self.loss(forward(model, inputs), target)
        loss.backward()
        optimizer.step()
        return loss

    def files(self) -> Mapping[str, str]:
        """Text files, by name, that the run folder needs for the model to be used later."""
        return {}


def forward(model: nn.Module, inputs: Any) -> Any:
    """Call a model on a tensor, on a mapping of keyword arguments, or on a sequence of them."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, list | tuple) else model(inputs)


def overrides(task: Task, method: str) -> bool:
    """Whether a task has its own version of one of `Task`'s methods."""
    return method in vars(task) or getattr(type(task), method) is not getattr(Task, method)


def data_of(task: Task, client: Client) -> ClientData:
    """A client's examples, in whichever form the task gives them."""
    data = task.client_data(client)
    return data if isinstance(data, ClientData) else ClientData(data)


class NumberedClients(Sequence[str]):
    """`client-0`, `client-1` and so on, without a string in memory for each."""

    def __init__(self, count: int) -> None:
        self._numbers = range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return [self[number] for number in self._numbers[index]]
        return f"client-{self._numbers[index]}"
