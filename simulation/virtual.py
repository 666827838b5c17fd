"""Virtual clients as the round loop's federation."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fl_app import sampling
from fl_app.assessment import MOST_EVALUATORS
from fl_app.errors import UserError
from fl_app.evaluation import Scores, pooled
from fl_app.federation import NO_REPLY, Assignment, ClientScores
from fl_app.tasks.examples import size_of
from fl_app.tasks.task import Task
from simulation import attacks, chunks
from simulation.backends import Backend
from simulation.worker import Worker
from strategies import randomness
from strategies.intake import Intake, Tally
from strategies.layout import Weights
from strategies.updates import Rejection, name_order

log = logging.getLogger(__name__)

_FEWEST_TEST_ROWS = 500
# Sizes are read up front, to even out the workers' loads, if a few rounds would read them anyway.
_LEAST_FRACTION, _MOST_SIZES = 0.1, 10_000


class VirtualFederation:
    """Spreads each round's clients over a back end's workers, in fixed chunks."""

    quorum = 0.0
    replayable = True

    def __init__(self, task: Task, backend: Backend) -> None:
        self._config, self._backend = task.config, backend
        self._names, self._test_size = task.clients(), size_of(task.server_data())
        self._attackers = attacks.attackers(task.config, len(self._names))
        self._sizes: dict[int, int] = {}
        self._unscored: set[str] = set()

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
        parts = chunks.cut(cohort, *self._shape, self._costs)
        if config.attack.name not in attacks.OMNISCIENT:
            yield from self._backend.map(Worker.do_train, (assignment, intake), parts)
            return
        keep_all = replace(intake, mean=None, clip=None, scaffold=None)
        honest = Tally.merged(self._backend.map(Worker.do_train, (assignment, keep_all), parts))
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
        parts = _ranges(range(self._test_size), self._shape[0], _FEWEST_TEST_ROWS)
        return pooled(self._backend.map(Worker.do_test, weights, parts))

    def evaluate(self, weights: Weights, cohort: Sequence[int]) -> list[ClientScores]:
        parts = self._backend.map(Worker.do_evaluate, weights, chunks.cut(cohort, *self._shape))
        answers = sorted(itertools.chain(*parts), key=lambda answer: name_order(answer.client))
        scores = [answer for answer in answers if isinstance(answer, ClientScores)]
        for failure in (answer for answer in answers if isinstance(answer, Rejection)):
            if not scores:
                raise UserError(f"evaluation failed at {failure.client}: {failure.reason}")
            if failure.client not in self._unscored and not self._config.private:
                self._unscored.add(failure.client)
                log.warning("%s is left out of evaluation: %s", failure.client, failure.reason)
        return scores

    @functools.cached_property
    def _shape(self) -> tuple[int, int]:
        """How many chunks can run at once, and how many clients the trainer batches."""
        ((width, on_gpu, reason),) = self._backend.map(Worker.do_describe, None, [None])
        # The details depend on one client's data.
        log.info("Training with the %s", reason.split(",")[0] if self._config.private else reason)
        return chunks.lanes(on_gpu=on_gpu, distributed=self._backend.distributed), width

    @functools.cached_property
    def _costs(self) -> list[int] | None:
        clients, (lanes, _) = range(len(self._names)), self._shape
        if (
            lanes == 1
            or self._config.fraction_train < _LEAST_FRACTION
            or len(clients) > _MOST_SIZES
        ):
            return None
        parts = self._backend.map(Worker.do_costs, None, _ranges(clients, lanes, 1))
        return [cost for part in parts for cost in part]


def _ranges(whole: range, count: int, least: int) -> list[range]:
    step = max(least, math.ceil(len(whole) / count))
    return [whole[start : start + step] for start in whole[::step]]
