"""The cohort trainer: it groups jobs and hands each group to an engine."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

from fl_app.errors import describe
from fl_app.training.jobs import Job, Trainer
from simulation.cohort.lineup import Lineup
from strategies.layout import Weights
from strategies.matrix import Matrix
from strategies.updates import Rejection, Sender, Updates

log = logging.getLogger(__name__)


class Unbatchable(Exception):
    """Why an engine cannot train a model."""


class Engine(Protocol):
    """A way to take many clients through their steps at once."""

    name: str

    def width(self, batch: int) -> int:
        """How many clients to train at once, if each step has `batch` examples of each."""

    def train(self, weights: Weights, lineup: Lineup) -> tuple[Matrix, Tensor]:
        """Each client's update, and the sum of its losses."""


class CohortTrainer:
    """Trains clients of like size together. No client's numbers reach another's update."""

    def __init__(self, engine: Engine, like: Tensor, batch: int, fallback: Trainer) -> None:
        self.engine, self.like, self.fallback = engine, like, fallback
        self.width = engine.width(batch)

    def train(self, weights: Weights, jobs: Sequence[Job]) -> Iterator[Updates | Rejection]:
        waiting = sorted(jobs, key=lambda job: (-len(job.batches), -len(job.batches[0])))
        while waiting:
            width = self.engine.width(len(waiting[0].batches[0]))
            width = math.ceil(len(waiting) / math.ceil(len(waiting) / width))  # Even groups.
            group, waiting = waiting[:width], waiting[width:]
            try:
                matrix, totals = self.engine.train(weights, Lineup(group, self.like))
            except Exception as error:  # Some client's data: alone, each shows whether it is.
                log.debug("a group is trained client by client after %s", describe(error))
                yield from self.fallback.train(weights, group)
                continue
            senders = (
                Sender(job.name, job.count, total / len(job.batches))
                for job, total in zip(group, totals.tolist(), strict=True)
            )
            yield Updates(tuple(senders), matrix)
