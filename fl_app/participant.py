"""A client's side of a round: the same on a device and in a simulation."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import nn

from fl_app.composition import scaffold_of
from fl_app.errors import UserError, describe
from fl_app.evaluation import score
from fl_app.federation import Assignment, ClientScores
from fl_app.privacy.modes import clip_of, noise_of
from fl_app.tasks.catalogue import build_model, layout_of
from fl_app.tasks.examples import size_of
from fl_app.tasks.task import Client, ClientData, Task, data_of
from fl_app.training.jobs import Job, Trainer, shuffled_batches, training_device
from fl_app.training.per_client import PerClientTrainer
from fl_app.training.variates import Variates
from strategies.layout import Weights
from strategies.privacy.local import privatise
from strategies.updates import EMPTY, Rejection, Sender, Updates

# Enough that silos read their data once, and few enough that memory follows the cohort.
_CACHED_CLIENTS = 64

Results = Iterator[Updates | Rejection]


class Participant:
    """Trains and evaluates for one client or many, and applies the clients' own privacy.

    Args:
        state: a folder for what clients keep between rounds.
        explain: words a client's failure for the server.
    """

    durable = True
    """Whether that state must outlast a power cut."""

    def __init__(
        self, task: Task, state: Path, *, explain: Callable[[BaseException], str] = describe
    ) -> None:
        self.task, self.config, self.explain = task, task.config, explain
        self.device = training_device(self.config.train)
        self.model = build_model(task).to(self.device)
        self.layout = layout_of(self.model, self.config)
        self.data = functools.lru_cache(_CACHED_CLIENTS)(self._read)
        schedule = scaffold_of(self.config)
        self._variates = schedule and Variates(state, schedule, durable=self.durable)
        batch_norm = nn.modules.batchnorm._BatchNorm
        self._lone_example = not any(isinstance(m, batch_norm) for m in self.model.modules())

    @functools.cached_property
    def trainer(self) -> Trainer:
        """What takes the clients' steps."""
        if self.config.privacy.mode == "record":
            from fl_app.training.dp_sgd import DpSgdTrainer  # Opacus is slow to import.

            return DpSgdTrainer(self.task, self.model, self.layout, self.explain)
        return PerClientTrainer(self.task, self.model, self.layout, self.explain)

    def warm_up(self) -> None:
        """Import what training needs, which on a small device can outlast a round's deadline."""
        _ = self.trainer
        torch.optim.SGD(self.model.parameters()).zero_grad()

    def size(self, client: Client) -> int:
        """A client's number of training examples."""
        return size_of(self.data(client).train)

    def train(self, assignment: Assignment, clients: Sequence[Client]) -> Results:
        """Each client's update as it may leave the client, or why there is none."""
        if self.config.privacy.mode in ("local", "record"):
            for client in clients:
                if not assignment.noise.get(client.name, 0) > 0:
                    raise UserError(f"{client.name} was given no noise multiplier")
        results = self._trained(assignment, clients)
        if self.config.privacy.mode == "local":
            results = self._privatised(assignment, results)
        return results

    def evaluate(self, weights: Weights, clients: Sequence[Client]) -> list[ClientScores]:
        """The scores of those clients that have held-out examples."""
        self.layout.load(self.model, weights)
        return list(filter(None, map(self.scores, clients)))

    def scores(self, client: Client) -> ClientScores | None:
        """The scores of the model as it stands, if the client has held-out examples."""
        found = score(self.task, self.model, self.data(client).test)
        return ClientScores(client.name, found) if found else None

    def job(self, assignment: Assignment, client: Client) -> Job | None:
        """A client's training in a round, unless it has no examples."""
        data = self.data(client).train
        if not (count := size_of(data)):
            return None
        key = self.config.seed, assignment.round, client.name
        batches = shuffled_batches(count, self.config.train, key, lone_example=self._lone_example)
        correction = self._variates.correction(assignment, client.name) if self._variates else None
        noise = assignment.noise.get(client.name)
        return Job(client.name, data, count, batches, key, correction, noise)

    def _read(self, client: Client) -> ClientData:
        return data_of(self.task, client)

    def _trained(self, assignment: Assignment, clients: Sequence[Client]) -> Results:
        jobs = []
        for client in clients:
            try:
                job = self.job(assignment, client)
            except Exception as error:  # The user's task or files: one client's failure.
                yield Rejection(client.name, f"error: {self.explain(error)}")
                continue
            if job is None:
                yield Rejection(client.name, EMPTY)
            else:
                jobs.append(job)
        if jobs:
            results = self.trainer.train(assignment.weights, jobs)
            if self._variates:
                results = self._variates.remember(assignment, jobs, results)
            yield from results

    def _privatised(
        self, assignment: Assignment, results: Iterable[Updates | Rejection]
    ) -> Results:
        layout, clip, noise = self.layout, clip_of(self.config), noise_of(self.config)
        for result in results:
            if isinstance(result, Rejection):  # To say so would tell about the data.
                zero = torch.zeros(1, layout.size, dtype=layout.dtype, device=self.device)
                result = Updates.of([Sender(result.client, 1)], zero)
            multipliers = [assignment.noise[sender.name] for sender in result.senders]
            yield privatise(result, clip, multipliers, noise, assignment.round)
