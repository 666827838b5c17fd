"""The reference trainer: one client after another, through the module itself and autograd."""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fl_app.errors import describe
from fl_app.tasks.examples import take, to_model
from fl_app.tasks.task import Task, overrides
from fl_app.training.jobs import Job
from fl_app.training.seeding import seed_globals
from strategies import randomness
from strategies.layout import Layout, Weights
from strategies.updates import Rejection, Sender, Updates

# Small updates go on in batches of this size, since each batch has a fixed cost.
_BATCH_ELEMENTS = 1 << 21


class _PlainSgd:
    """As much of an optimiser as our own steps use.

    Torch's spends a twentieth of a small model's step on bookkeeping, and a second on an import.
    """

    def __init__(self, parameters: list[nn.Parameter], rate: float) -> None:
        self.parameters, self.rate = parameters, rate

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        pairs = [(p, p.grad) for p in self.parameters if p.grad is not None]
        if pairs:
            values, gradients = zip(*pairs, strict=True)
            torch._foreach_add_(values, gradients, alpha=-self.rate)


class PerClientTrainer:
    """Trains any model and any task. Every faster trainer is tested against this one."""

    width = 1

    def __init__(
        self,
        task: Task,
        model: nn.Module,
        layout: Layout,
        explain: Callable[[BaseException], str] = describe,
    ) -> None:
        self.task, self.model, self.layout, self.explain = task, model, layout, explain
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        # Buffers that do not travel must not carry a client's data to the next, or to evaluation.
        travelling = {entry.name for entry in layout.entries}
        self._kept = {n: b.clone() for n, b in model.named_buffers() if n not in travelling}

    def train(self, weights: Weights, jobs: Sequence[Job]) -> Iterator[Updates | Rejection]:
        device = next(iter(self.parameters.values())).device
        weights = {name: tensor.to(device) for name, tensor in weights.items()}
        together = max(1, _BATCH_ELEMENTS // max(1, self.layout.size))
        for first in range(0, len(jobs), together):
            some, senders = jobs[first : first + together], list[Sender]()
            rows = torch.empty(len(some), self.layout.size, dtype=self.layout.dtype, device=device)
            for job in some:
                if isinstance(result := self._train(weights, job), Rejection):
                    yield result
                    continue
                self.layout.subtract(self.layout.tensors(self.model), weights, rows[len(senders)])
                senders.append(result)
            if senders:
                yield Updates.of(senders, rows[: len(senders)])

    def _train(self, weights: Weights, job: Job) -> Sender | Rejection:
        """Leave a client's trained weights in the model."""
        self.layout.load(self.model, weights)
        self.model.train()
        seed_globals(randomness.integer("dropout", *job.key))
        try:
            return Sender(job.name, job.count, self._steps(job, self._optimizer(weights, job)))
        except Exception as error:  # The user's model or data: one client's failure.
            return Rejection(job.name, f"error: {self.explain(error)}")
        finally:
            for name, first in self._kept.items():
                self.model.get_buffer(name).copy_(first)

    def _steps(self, job: Job, optimizer: Optimizer) -> float | None:
        """Run a job's steps, and return the mean loss."""
        like = next(iter(self.parameters.values()))
        losses = []
        for rows in job.batches:
            inputs, target = to_model(take(job.data, rows), like)
            losses.append(self.task.train_step(self.model, inputs, target, optimizer).detach())
        return float(torch.stack(losses).float().mean())

    def _optimizer(self, weights: Weights, job: Job) -> Optimizer:
        train, mu = self.task.config.train, self.task.config.strategy.proximal
        parameters = list(self.parameters.values())
        rate, decay = train.learning_rate, train.weight_decay
        optimizer: Optimizer
        plain = train.optimizer == "sgd" and not (train.momentum or decay or mu)
        if plain and job.correction is None and not overrides(self.task, "train_step"):
            return cast(Optimizer, _PlainSgd(parameters, rate))
        if train.optimizer == "sgd":
            optimizer = SGD(parameters, rate, train.momentum, weight_decay=decay, foreach=True)
        else:
            # The fused kernel computes in float32, without which half precision divides by zero.
            kind = Adam if train.optimizer == "adam" else AdamW
            optimizer = kind(parameters, rate, weight_decay=decay, fused=True)
        # As hooks, the corrections for drift also reach a user's own training step.
        if mu:
            optimizer.register_step_pre_hook(lambda *_: self._pull_towards(weights, mu))
        if (correction := job.correction) is not None:
            optimizer.register_step_post_hook(lambda *_: self._move(correction, -rate))
        return optimizer

    @torch.no_grad()
    def _pull_towards(self, weights: Weights, mu: float) -> None:
        """Add the gradient of FedProx's term, μ/2 ‖θ − θ₀‖² (Li et al. 2020)."""
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                parameter.grad.add_(parameter - weights[name], alpha=mu)

    @torch.no_grad()
    def _move(self, direction: Tensor, rate: float) -> None:
        views = self.layout.split(direction)
        for name, parameter in self.parameters.items():
            parameter.add_(views[name].to(parameter.device), alpha=rate)
