"""The virtual clients of one process. Every worker can play any of them."""

import functools
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fl_app.errors import UserError
from fl_app.evaluation import Scores, score
from fl_app.federation import Assignment, ClientScores
from fl_app.participant import Participant, Results
from fl_app.tasks.examples import size_of, subset, take, to_model
from fl_app.tasks.task import Client, ClientData, Task, forward
from fl_app.training.jobs import Job
from simulation import attacks
from simulation.cohort import choose_trainer, for_evaluation
from simulation.cohort.trainer import CohortTrainer
from simulation.patience import blamed
from strategies import randomness
from strategies.intake import Intake, Tally
from strategies.layout import Weights
from strategies.updates import Rejection

_MOST_CANDIDATES = 100
_GROUPS = 4


class Worker(Participant):
    """A participant with cohort training and simulated trouble.

    A back end calls the methods that start with `do_`, each with what a round's calls share and
    one piece of the work. Clients are given by their positions.
    """

    durable = False

    def __init__(self, task: Task, state: Path) -> None:
        if task.config.strategy.name == "scaffold" and not state.parent.is_dir():
            raise UserError(f"scaffold keeps its state in {state}, which every Ray node must share")
        super().__init__(task, state)
        self._names, config = task.clients(), self.config
        self._attackers = attacks.attackers(config, len(self._names))
        self._empty = attacks.chosen("empty", config.attack.empty, len(self._names), config.seed)
        if self.device.type == "cuda":  # Its fastest kernels add in an order that varies.
            torch.backends.cudnn.deterministic = True
        self._evaluator = self.model
        with blamed("choosing a trainer", config.round_timeout):
            # Its notes on groups that failed would tell of clients' data.
            logging.getLogger("simulation.cohort").setLevel("ERROR" if config.private else "NOTSET")
            self._reason = self._choose()
            if config.private and size_of(self._server_data):
                self._rehearse()

    def do_describe(self, _: None, __: None) -> tuple[int, bool, str]:
        """How many clients the trainer likes at once, whether on a GPU, and which it is and why."""
        with blamed("choosing a trainer"):
            return self.trainer.width, self.device.type != "cpu", self._reason

    def do_train(self, shared: tuple[Assignment, Intake], chunk: Sequence[int]) -> Tally:
        """Train some clients, and reduce their updates as far as the rule allows."""
        (assignment, intake), clients = shared, [self._client(index) for index in chunk]
        hostile = {self._names[index] for index in chunk if self._attackers[index]}
        with blamed("training", self.config.round_timeout * len(chunk)):
            # A few groups' data at a time: enough to find clients of like size among them.
            step = _GROUPS * self.trainer.width
            parts = (clients[start : start + step] for start in range(0, len(clients), step))
            results: Results = (r for part in parts for r in self.train(assignment, part))
            if hostile:
                results = attacks.tampered(self.config, assignment.round, results, hostile)
            return intake.take_all(results)

    def do_test(self, weights: Weights, rows: range) -> Scores | None:
        """Scores on a part of the server's test set."""
        assert self._server_data is not None
        with blamed("evaluation", self.config.round_timeout):
            self.layout.load(self.model, weights)
            return score(self.task, self._evaluator, subset(self._server_data, np.array(rows)))

    def do_evaluate(self, weights: Weights, chunk: Sequence[int]) -> list[ClientScores | Rejection]:
        """Some clients' scores on their own held-out examples, or why they failed."""
        answers: list[ClientScores | Rejection] = []
        with blamed("evaluation", self.config.round_timeout * len(chunk)):
            self.layout.load(self.model, weights)
            for client in filter(self._readable, map(self._client, chunk)):
                try:
                    answers += filter(None, [self.scores(client)])
                except Exception as error:  # The user's model or data: one client's failure.
                    answers.append(Rejection(client.name, self.explain(error)))
        return answers

    def do_size(self, _: None, index: int) -> int:
        """A client's number of training examples."""
        with blamed(f"reading the data of {self._names[index]}", self.config.round_timeout):
            return self.size(self._client(index))

    def do_costs(self, _: None, chunk: Sequence[int]) -> list[int]:
        """Roughly what each client costs to train: its steps, and one more for its update."""
        batch, clients = self.config.train.batch_size, map(self._client, chunk)
        with blamed("reading clients' data", self.config.round_timeout * len(chunk)):
            return [1 + (self._readable(c) and math.ceil(self.size(c) / batch)) for c in clients]

    def job(self, assignment: Assignment, client: Client) -> Job | None:
        job, chance = super().job(assignment, client), self.config.attack.stragglers
        if job is None or not chance or randomness.uniform("straggles", *job.key) >= chance:
            return job
        steps = math.ceil(len(job.batches) * (1 - randomness.uniform("steps", *job.key)))
        return replace(job, batches=job.batches[:steps])

    def _read(self, client: Client) -> ClientData:
        data = super()._read(client)
        if self._empty[client.index]:
            return ClientData(subset(data.train, np.arange(0)))
        flips = self.config.attack.name == "label-flip" and self._attackers[client.index]
        if flips and size_of(data.train):
            return replace(data, train=attacks.with_labels_flipped(data.train, self._classes(data)))
        return data

    @torch.no_grad()
    def _classes(self, data: ClientData) -> int:
        if self.task.classes:
            return len(self.task.classes)
        inputs, target = to_model(take(data.train, np.arange(1)), next(self.model.parameters()))
        return 0 if target.is_floating_point() else int(forward(self.model.eval(), inputs).shape[1])

    @functools.cached_property
    def _server_data(self) -> torch.utils.data.Dataset[object] | None:
        return self.task.server_data()

    def _choose(self) -> str:
        """Choose the trainer, alike in every worker: from the first model and one fixed client."""
        if self.config.privacy.mode == "record":
            return "per-client trainer with DP-SGD, as privacy.mode = record needs"
        if (sample := self._sample()) is None:
            return "per-client trainer, since the first clients have no examples"
        self.trainer, reason = choose_trainer(self.task, self.model, self.layout, sample)
        if isinstance(self.trainer, CohortTrainer):
            self._evaluator = for_evaluation(self.model, sample)
        return reason

    def _rehearse(self) -> None:
        """Take a step on the server's own data, since a private run hides clients' failures."""
        assert self._server_data is not None
        rows = np.arange(min(size_of(self._server_data), self.config.train.batch_size))
        job = Job("server", subset(self._server_data, rows), len(rows), [rows], (), None, 1.0)
        weights = {name: tensor.clone() for name, tensor in self.layout.tensors(self.model).items()}
        for result in self.trainer.train(weights, [job]):
            if isinstance(result, Rejection):
                raise UserError(
                    f"the model cannot be trained: {result.reason.removeprefix('error: ')}"
                )

    def _sample(self) -> Job | None:
        """The job of the first client that fills a batch, or else of the largest."""
        control = torch.zeros(self.layout.trained, dtype=self.layout.dtype)
        assignment, best = Assignment(0, {}, control), None
        for client in map(self._client, range(min(len(self._names), _MOST_CANDIDATES))):
            job = self._readable(client) and Participant.job(self, assignment, client)
            if job and (best is None or job.count > best.count):
                best = job
            if best and best.count >= self.config.train.batch_size:
                break
        return best

    def _readable(self, client: Client) -> bool:
        try:
            self.data(client)
        except Exception:  # Training reports this client's failure, with its cause.
            return False
        return True

    def _client(self, index: int) -> Client:
        return Client(self._names[index], index, len(self._names))
