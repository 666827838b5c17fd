"""What clients send back: updates, or the reason why there is none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from strategies.matrix import Dense, Matrix, Stacked

EMPTY = "no examples"


@dataclass(frozen=True)
class Sender:
    """A client, with what it reports beside its update."""

    name: str
    count: float
    """Its number of training examples."""
    loss: float | None = None
    """Its mean training loss, where it may be told."""


@dataclass(frozen=True)
class Rejection:
    """A client that was left out of a round, and why."""

    client: str
    reason: str


@dataclass(frozen=True)
class Updates:
    """A batch of updates: row `i` is the model of `senders[i]` minus the global model, flat."""

    senders: tuple[Sender, ...]
    matrix: Matrix

    @classmethod
    def of(cls, senders: Sequence[Sender], values: Tensor) -> Self:
        """Wrap a `[clients, size]` tensor."""
        return cls(tuple(senders), Dense(values))

    @classmethod
    def join(cls, batches: Sequence["Updates"]) -> Self:
        """Several batches as one, without a copy."""
        senders = tuple(sender for batch in batches for sender in batch.senders)
        parts = [batch.matrix for batch in batches]
        return cls(senders, parts[0] if len(parts) == 1 else Stacked(parts))

    @property
    def values(self) -> Tensor:
        """The updates as one `[clients, size]` tensor, to be read only."""
        return self.matrix.dense()

    def select(self, rows: Sequence[int]) -> "Updates":
        """The given rows alone."""
        if list(rows) == list(range(len(self))):
            return self
        return Updates(tuple(self.senders[row] for row in rows), self.matrix.select(rows))

    def __len__(self) -> int:
        return len(self.senders)


def name_order(name: str) -> tuple[int, str]:
    """The sort key for client names, under which `client-9` comes before `client-10`."""
    return len(name), name
