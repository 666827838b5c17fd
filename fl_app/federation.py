"""The seam between the round loop and the clients, virtual or real."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from fl_app.evaluation import Scores
from strategies.intake import Intake, Tally
from strategies.layout import Weights


@dataclass(frozen=True)
class Assignment:
    """What the server sends to a round's clients."""

    round: int
    weights: Weights
    control: Tensor | None = None
    """SCAFFOLD's server control variate, flat over the trained parameters."""
    noise: Mapping[str, float] = field(default_factory=dict)
    """Under `local` and `record` privacy, each sampled client's noise multiplier."""
    saved_round: int = 0
    """The last round in the server's checkpoint: no resume needs clients' state before it."""
    counted: Mapping[str, int] = field(default_factory=dict)
    """Where replies get lost: the round after which a client's SCAFFOLD state is void."""


@dataclass(frozen=True)
class ClientScores:
    """One client's evaluation on its own held-out examples."""

    client: str
    scores: Scores


class Federation(Protocol):
    """The clients of a run. A client is addressed by its position in the latest `roster`."""

    @property
    def quorum(self) -> float:
        """The share of a cohort that must reply for a round to count."""

    @property
    def replayable(self) -> bool:
        """Whether a lost round can be redone for free, so that not every round needs saving."""

    def roster(self) -> Sequence[str]:
        """The names of the clients that can take part now, in `name_order`."""

    def size(self, client: int) -> int:
        """A client's number of training examples. Asked under `record` only, where it is public."""

    def train(
        self, assignment: Assignment, cohort: Sequence[int], intake: Intake
    ) -> Iterator[Tally]:
        """Train the cohort, and yield tallies in an order that the cohort alone fixes.

        Every client of the cohort ends in exactly one tally, as a voter or as left out; one that
        never answered is left out with a reason that starts with `NO_REPLY`.
        """

    def test(self, weights: Weights) -> Scores | None:
        """Scores on the server's test set, if there is one."""

    def evaluate(self, weights: Weights, cohort: Sequence[int]) -> list[ClientScores]:
        """Scores of those clients that have held-out examples and answered."""


NO_REPLY = "no reply"
