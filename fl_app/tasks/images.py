"""The built-in image tasks: one public data set, split among simulated clients."""

from abc import abstractmethod
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fl_app.config import RunConfig
from fl_app.tasks import idx, models
from fl_app.tasks.examples import subset
from fl_app.tasks.partition import Draws, Split, mirrored, partition
from fl_app.tasks.task import Client, ClientData, Task
from strategies import randomness
from strategies.threads import in_parallel

Images = tuple[NDArray[np.uint8], NDArray[np.uint8]]
"""Pixels, `[examples, side, side]`, and labels."""
_IMAGES_AT_ONCE = 2048


class ImageTask(Task):
    """Grey images in ten classes. A client's held-out examples are a part of the test set."""

    side: int
    centre: int
    spread: int
    """The model sees `(pixel − centre) / spread`."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__(config)
        self.input_shape = 1, self.side, self.side
        self.example_bytes = self.side**2 + 1
        self._splits: dict[int, tuple[Split | Draws, Split | None]] = {}

    @abstractmethod
    def _read(self, *, test: bool) -> Images:
        """The training set or the test set."""

    def model(self) -> nn.Module:
        return models.build(self.config.task.model, (1, self.side, self.side), 10)

    def load(self) -> None:
        self._split(len(self.clients()))

    def server_data(self) -> Dataset[Any]:
        return self._test

    def client_data(self, client: Client) -> ClientData:
        if client.index is None or client.count is None:
            return ClientData(self._train)
        train, test = self._split(client.count)
        held_out = subset(self._test, test.rows(client.index)) if test else None
        return ClientData(subset(self._train, train.rows(client.index)), held_out)

    @cached_property
    def _train(self) -> TensorDataset:
        return self._tensors(*self._read(test=False))

    @cached_property
    def _test(self) -> TensorDataset:
        return self._tensors(*self._read(test=True))

    def _tensors(self, pixels: NDArray[np.uint8], labels: NDArray[np.uint8]) -> TensorDataset:
        scaled = np.empty((len(pixels), 1, self.side, self.side), np.float32)

        def scale(start: int) -> None:
            rows = slice(start, start + _IMAGES_AT_ONCE)
            np.subtract(pixels[rows], self.centre, out=scaled[rows, 0], dtype=np.float32)
            scaled[rows] /= self.spread

        in_parallel(scale, range(0, len(pixels), _IMAGES_AT_ONCE))
        return TensorDataset(torch.from_numpy(scaled), torch.from_numpy(labels.astype(np.int64)))

    def _split(self, clients: int) -> tuple[Split | Draws, Split | None]:
        if clients not in self._splits:
            labels, held_out = (data.tensors[1].numpy() for data in (self._train, self._test))
            train = partition(labels, clients, self.config.task, self.config.seed)
            test = None
            if isinstance(train, Split):
                test = mirrored(held_out, labels, train, self.config.seed)
            self._splits[clients] = train, test
        return self._splits[clients]


class Digits(ImageTask):
    """The 1,797 handwritten digits that come with scikit-learn (Alpaydin and Kaynak, UCI)."""

    classes = tuple("0123456789")
    side, centre, spread = 8, 5, 6  # The pixels' mean and deviation, rounded.

    def _read(self, *, test: bool) -> Images:
        # Straight from the package's file: importing scikit-learn would take over a second.
        package = find_spec("sklearn")
        assert package and package.origin
        file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
        table = np.loadtxt(file, delimiter=",", dtype=np.uint8)
        # A fifth is held out, and the same fifth under every seed.
        table = table[(randomness.permutation(len(table), "digits") % 5 == 0) == test]
        return table[:, :-1].reshape(-1, 8, 8), table[:, -1]


class FashionMnist(ImageTask):
    """Zalando's 70,000 pictures of clothes (Xiao et al. 2017)."""

    classes = (
        *("T-shirt", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    side, centre, spread = 28, 0, 255

    def _read(self, *, test: bool) -> Images:
        return idx.fashion_mnist(self.config.task.data, "t10k" if test else "train")
