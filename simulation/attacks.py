"""What simulated attackers do. They need not follow the protocol, so this comes after any noise."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from fl_app.config import RunConfig
from fl_app.sampling import cohort_size
from fl_app.tasks.examples import resolve, size_of, subset
from strategies import randomness
from strategies.updates import Rejection, Updates

DEFAULT_SCALES = {
    "sign-flip": 10.0,
    "gaussian": 1.0,
    "alie": 1.5,
    "ipm": 2.0,
    "lying-count": 1000.0,
}
OMNISCIENT = ("alie", "ipm")
"""These see the round's honest updates, and all their attackers send the same one."""


def chosen(purpose: str, share: float, clients: int, seed: int) -> NDArray[np.bool_]:
    """A mask of that share of the clients, at least one unless it is 0, fixed for the run."""
    mask = np.zeros(clients, bool)
    count = cohort_size(clients, share) if share else 0
    mask[randomness.generator(purpose, seed).choice(clients, count, replace=False)] = True
    return mask


def attackers(config: RunConfig, clients: int) -> NDArray[np.bool_]:
    """Which clients attack."""
    share = 0 if config.attack.name == "none" else config.attack.fraction
    return chosen("attackers", share, clients, config.seed)


def tampered(
    config: RunConfig, round_number: int, results: Iterable[Updates | Rejection], hostile: set[str]
) -> Iterator[Updates | Rejection]:
    """A trainer's results, after each `hostile` client has changed its own."""
    name, scale = config.attack.name, _scale(config)
    for result in results:
        if isinstance(result, Rejection) or not (rows := _rows(result, hostile)):
            yield result
        elif name == "lying-count":
            senders = [
                replace(sender, count=sender.count * scale) if sender.name in hostile else sender
                for sender in result.senders
            ]
            yield Updates(tuple(senders), result.matrix)
        elif name in ("sign-flip", "gaussian", "nan"):
            values = result.values.clone()
            for row in rows:
                key = "attack", config.seed, round_number, result.senders[row].name
                _spoil(values[row], name, scale, key)
            yield Updates.of(result.senders, values)
        else:
            yield result


def conspired(config: RunConfig, batches: Sequence[Updates], hostile: set[str]) -> Updates:
    """A whole cohort's updates, after an omniscient attack.

    "A little is enough" (Baruch et al. 2019) stays some deviations from the honest mean;
    inner-product manipulation (Xie et al. 2020) points against it.
    """
    cohort = Updates.join(batches)
    rows, scale = _rows(cohort, hostile), _scale(config)
    honest = sorted(set(range(len(cohort))).difference(rows))
    if not rows or not honest:
        return cohort
    values = torch.cat([batch.values for batch in batches])
    shares = torch.zeros(len(cohort)).index_fill_(0, torch.tensor(honest), 1 / len(honest))
    mean = shares.to(values) @ values
    if config.attack.name == "ipm":
        values[rows] = -scale * mean
    else:
        values[rows] = mean - scale * (shares.to(values) @ (values - mean).square_()).sqrt()
    return Updates.of(cohort.senders, values)


def with_labels_flipped(data: Dataset[Any], classes: int) -> Dataset[Any]:
    """Class `y` becomes `classes − 1 − y`, and a number to predict changes its sign."""
    source, rows = resolve(data, np.arange(size_of(data)))
    if type(source) is TensorDataset:
        inputs, targets = source.tensors
        return subset(TensorDataset(inputs, _flip(targets, classes)), rows)
    return _Flipped(data, classes)


class _Flipped(Dataset[Any]):
    def __init__(self, data: Dataset[Any], classes: int) -> None:
        self.data, self.classes = data, classes

    def __len__(self) -> int:
        return size_of(self.data)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        inputs, target = self.data[index]
        return inputs, _flip(torch.as_tensor(target), self.classes)


def _flip(targets: Tensor, classes: int) -> Tensor:
    return -targets if targets.is_floating_point() else classes - 1 - targets


def _spoil(update: Tensor, name: str, scale: float, key: tuple[object, ...]) -> None:
    if name == "gaussian":
        noise = randomness.generator(*key).standard_normal(len(update), np.float32)
        update.copy_(torch.from_numpy(noise))
    update.mul_({"sign-flip": -scale, "gaussian": scale, "nan": torch.nan}[name])


def _rows(updates: Updates, hostile: set[str]) -> list[int]:
    return [row for row, sender in enumerate(updates.senders) if sender.name in hostile]


def _scale(config: RunConfig) -> float:
    return config.attack.scale or DEFAULT_SCALES.get(config.attack.name, 1.0)
