"""Splitting one labelled data set among clients (Li et al. 2022, NIID-Bench)."""

import numpy as np
from numpy.typing import NDArray

from fl_app.config.schema import TaskConfig
from fl_app.errors import ConfigError
from fl_app.tasks.examples import Rows
from strategies import randomness

Labels = NDArray[np.int64]


class Split:
    """Every example belongs to one client, or to none. A client may have no examples."""

    def __init__(self, owners: NDArray[np.int64]) -> None:
        # Sorted owners, not an offset a client: memory follows the data, however many clients.
        self._order = owners.argsort(kind="stable")
        self._sorted = owners[self._order]
        self.owners = owners
        """Each example's client, or -1."""

    def rows(self, client: int) -> Rows:
        """A client's examples."""
        start, stop = self._sorted.searchsorted([client, client + 1])
        return self._order[start:stop]


class Draws:
    """Each client draws its examples when they are first wanted, so clients may share some."""

    def __init__(self, labels: Labels, config: TaskConfig, seed: int) -> None:
        self._config, self._seed, self._order = config, seed, labels.argsort(kind="stable")
        _, self._starts, self._sizes = np.unique(
            labels[self._order], return_index=True, return_counts=True
        )

    def rows(self, client: int) -> Rows:
        """A client's examples."""
        config, classes = self._config, len(self._sizes)
        count = config.examples_per_client or 0
        if not classes:
            return self._order
        random = randomness.generator("draws", self._seed, client)
        if config.partition == "quantity":  # A Dirichlet share among very many is Gamma.
            count = round(count * random.gamma(config.alpha) / config.alpha)
        if config.partition in ("iid", "quantity"):
            return random.integers(len(self._order), size=count)
        if config.partition == "dirichlet":
            drawn = random.choice(classes, count, p=random.dirichlet([config.alpha] * classes))
        else:
            drawn = random.choice(random.permutation(classes)[: config.labels_per_client], count)
        rows: Rows = self._order[self._starts[drawn] + random.integers(self._sizes[drawn])]
        return rows


def partition(labels: Labels, clients: int, config: TaskConfig, seed: int) -> Split | Draws:
    """Split examples with these labels as `task.partition` says."""
    if config.examples_per_client:
        return Draws(labels, config, seed)
    random = randomness.generator("partition", seed)
    size = len(labels)
    if config.partition == "iid":
        return Split(random.permutation(size) % clients)
    if config.partition == "quantity":
        shares = random.dirichlet(np.full(clients, config.alpha))
        return Split(random.permutation(_deal(size, shares)))
    classes, members = np.unique(labels, return_inverse=True)
    held = _held_labels(len(classes), clients, config, random)
    owners, totals = np.full(size, -1), np.zeros(clients)
    for label in range(len(classes)):
        if held is not None:
            shares = (held == label).any(1).astype(float)
        else:
            # As in NIID-Bench, a client that already has an even share is fed no more.
            shares, hungry = np.zeros(clients), totals < size / clients
            shares[hungry] = random.dirichlet(np.full(hungry.sum(), config.alpha))
        if shares.any():
            rows = random.permutation(np.flatnonzero(members == label))
            owners[rows] = _deal(len(rows), shares)
            totals += np.bincount(owners[rows], minlength=clients)
    return Split(owners)


def mirrored(labels: Labels, like: Labels, split: Split, seed: int) -> Split:
    """Split held-out examples so that each client's label mix follows its mix in `like`."""
    random, owners = randomness.generator("held-out", seed), np.full(len(labels), -1)
    for label in np.unique(labels):
        rows, source = np.flatnonzero(labels == label), np.sort(split.owners[like == label])
        if len(source):
            places = (np.arange(len(rows)) + random.random()) * len(source) / len(rows)
            owners[random.permutation(rows)] = source[places.astype(int)]
    return Split(owners)


def _held_labels(
    classes: int, clients: int, config: TaskConfig, random: np.random.Generator
) -> NDArray[np.int64] | None:
    """Under `labels`, the labels that each client holds, `[clients, labels a client]`."""
    if config.partition != "labels":
        return None
    each = config.labels_per_client
    if each > classes:
        raise ConfigError(f"task.labels-per-client = {each}: the data has only {classes} labels")
    # A team is just enough clients to hold every label; each team deals its own shuffle.
    team = -(-classes // each)
    teams, places = np.divmod(np.arange(clients), team)
    shuffles = random.permuted(np.tile(np.arange(classes), (teams[-1] + 1, 1)), axis=1)
    hands = (places[:, None] * each + np.arange(each)) % classes
    held: NDArray[np.int64] = shuffles[teams[:, None], hands]
    return held


def _deal(size: int, shares: NDArray[np.float64]) -> NDArray[np.int64]:
    """The owner of each of `size` examples, in proportion to the shares."""
    ends = shares.cumsum()
    places = (np.arange(size) + 0.5) * ends[-1] / size
    return np.asarray(ends.searchsorted(places, side="right"), np.int64)
