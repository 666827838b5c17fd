"""Virtual clients as the round loop's federation."""

import functools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fl_app import sampling
from fl_app.assessment import MOST_EVALUATORS
from fl_app.evaluation import Scores, pooled
from fl_app.federation import NO_REPLY, Assignment, ClientScores
from fl_app.tasks.examples import size_of
from fl_app.tasks.task import Task
from simulation import attacks
from simulation.backends import Backend
from simulation.worker import Worker
from strategies import randomness
from strategies.intake import Intake, Tally
from strategies.layout import Weights
from strategies.updates import Rejection

log = logging.getLogger(__name__)

# Chunks follow from the cohort alone, never from the number of workers: they fix the order of sums.
_FEWEST_CHUNKS = 4
_MOST_CHUNKS = 64
_TEST_ROWS = 1000


class VirtualFederation:
    """Spreads each round's clients over a back end's workers, in fixed chunks."""

    quorum = 0.0
    replayable = True

    def __init__(self, task: Task, backend: Backend, *, on_gpu: bool) -> None:
        self._config, self._backend, self._on_gpu = task.config, backend, on_gpu
        self._names, self._test_size = task.clients(), size_of(task.server_data())
        self._attackers = attacks.attackers(task.config, len(self._names))
        self._sizes: dict[int, int] = {}

    def roster(self) -> Sequence[str]:
        return self._names

    def size(self, client: int) -> int:
        if client not in self._sizes:
            (self._sizes[client],) = self._backend.map(Worker.do_size, None, [client])
        return self._sizes[client]

    def train(
        self, assignment: Assignment, cohort: Sequence[int], intake: Intake
    ) -> Iterator[Tally]:
        config, names = self._config, self._names
        if chance := config.attack.dropouts:
            key = "drops out", config.seed, assignment.round
            gone = {index for index in cohort if randomness.uniform(*key, names[index]) < chance}
            yield Tally(left_out=[Rejection(names[i], f"{NO_REPLY}: dropped out") for i in gone])
            cohort = [index for index in cohort if index not in gone]
        chunks = self._chunks(cohort)
        if config.attack.name not in attacks.OMNISCIENT:
            yield from self._backend.map(Worker.do_train, (assignment, intake), chunks)
            return
        keep_all = replace(intake, mean=None, clip=None, scaffold=None)
        honest = Tally.merged(self._backend.map(Worker.do_train, (assignment, keep_all), chunks))
        yield Tally(left_out=honest.left_out)
        if honest.kept:
            hostile = {names[index] for index in cohort if self._attackers[index]}
            yield intake.take_all([attacks.conspired(config, honest.kept, hostile)], reused=False)

    def test(self, weights: Weights) -> Scores | None:
        if not self._test_size and self._config.private:
            key = "evaluators", self._config.seed
            answers = self.evaluate(
                weights, sampling.sample(len(self._names), MOST_EVALUATORS, key)
            )
            return pooled(answer.scores for answer in answers)
        rows = range(self._test_size)
        step = len(rows) + 1 if self._on_gpu else _TEST_ROWS
        parts = [rows[start : start + step] for start in rows[::step]]
        return pooled(self._backend.map(Worker.do_test, weights, parts))

    def evaluate(self, weights: Weights, cohort: Sequence[int]) -> list[ClientScores]:
        parts = self._backend.map(Worker.do_evaluate, weights, self._chunks(cohort))
        return [scores for part in parts for scores in part]

    @functools.cached_property
    def _width(self) -> int:
        ((width, reason),) = self._backend.map(Worker.do_describe, None, [None])
        # The details depend on one client's data.
        log.info("Training with the %s", reason.split(",")[0] if self._config.private else reason)
        return width

    def _chunks(self, cohort: Sequence[int]) -> list[Sequence[int]]:
        size = self._width
        if not self._on_gpu:
            size = min(size, math.ceil(len(cohort) / _FEWEST_CHUNKS))
        size = max(1, size, math.ceil(len(cohort) / _MOST_CHUNKS))
        return [cohort[start : start + size] for start in range(0, len(cohort), size)]
