"""DP-SGD (Abadi et al. 2016): the trainer of `record` privacy."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fl_app.errors import UserError
from fl_app.privacy.modes import clip_of, noise_of, steps_an_epoch
from fl_app.tasks.examples import Rows, take, to_model
from fl_app.tasks.task import Task
from fl_app.training.jobs import Job
from fl_app.training.per_client import PerClientTrainer
from fl_app.training.per_example import Batch, Layerwise, OneByOne
from fl_app.training.seeding import seed_globals
from strategies.layout import Layout

_MICRO_BATCH = 128
_MOST_GRADIENT_ELEMENTS = 1 << 28
_PROBE_EXAMPLES = 3

Bytes = bytearray | Tensor


class DpSgdTrainer(PerClientTrainer):
    """Each step: sample by Poisson, clip each example's gradient, add noise to the sum."""

    def __init__(
        self, task: Task, model: nn.Module, layout: Layout, explain: Callable[[BaseException], str]
    ) -> None:
        super().__init__(task, model, layout, explain)
        self._clip, self._noise = clip_of(task.config), noise_of(task.config)
        self._like = next(iter(self.parameters.values())).data
        self._micro = max(1, min(_MICRO_BATCH, _MOST_GRADIENT_ELEMENTS // layout.trained))
        self._reference = OneByOne(task, model, layout)
        self._method: OneByOne | None = None

    def _steps(self, job: Job, optimizer: Optimizer) -> None:
        """No loss is returned: it would not be covered by the noise."""
        assert job.noise_multiplier
        config, method = self.task.config, self._checked_method(job)
        steps, deviation = steps_an_epoch(config, job.count), job.noise_multiplier * self._clip
        total = self._zeros()
        gradients = self.layout.split(total)
        for step, (rows, seed) in enumerate(self._secret_steps(job, steps)):
            seed_globals(seed)
            before = self._snapshot()
            total.zero_()
            for start in range(0, len(rows), self._micro):
                batch = self._batch(job, rows[start : start + self._micro])
                method.add(batch, self._clip, gradients)
            self._require_unchanged(before)
            self._noise.add(total, deviation, "step", job.key, step)
            total.mul_(steps / job.count)  # Over a batch's expected size: its true size is secret.
            for name, parameter in self.parameters.items():
                parameter.grad = gradients[name].to(parameter.dtype)
            optimizer.step()
            optimizer.zero_grad()  # Or a model's own backward pass could add to the next sum.

    def _secret_steps(self, job: Job, steps: int) -> Iterator[tuple[Rows, int]]:
        """Each step's examples, and its seed: dropout's masks follow an example's place."""
        for epoch in range(self.task.config.train.epochs):
            # One draw decides, for each pair of a step and an example, whether they meet.
            pairs = self._noise.poisson_sample(
                steps * job.count, 1 / steps, "batch", job.key, epoch
            )
            step, rows = np.divmod(np.array(pairs, np.int64), job.count)
            batches = np.split(rows, step.searchsorted(np.arange(1, steps)))
            seeds = self._noise.stream("dropout", job.key, epoch).integers(steps).view(np.uint64)
            yield from zip(batches, seeds.tolist(), strict=True)

    def _checked_method(self, job: Job) -> OneByOne:
        """The quick method if it gives the reference's answer here, and else the reference."""
        if self._method is None and job.count >= _PROBE_EXAMPLES:
            self._method, before = self._reference, self._snapshot()
            for module in self.model.modules():
                if isinstance(module, nn.modules.dropout._DropoutNd):
                    module.eval()
            with suppress(Exception):  # A model can defeat layerwise gradients in any way.
                self._method = self._verified(self._batch(job, np.arange(_PROBE_EXAMPLES)))
            self.model.train()
            self._require_unchanged(before)
        return self._method or self._reference

    def _verified(self, batch: Batch) -> OneByOne:
        quick, found, expected = Layerwise(self.task, self.model, self.layout), *self._zeros(2)
        # So small a bound scales every gradient, which puts the norms to the test too.
        quick.add(batch, 1e-6, self.layout.split(found))
        self._reference.add(batch, 1e-6, self.layout.split(expected))
        tolerance = max(1e-3, 4 * torch.finfo(self._like.dtype).eps)
        if not (found - expected).norm() < tolerance * expected.norm():
            raise ArithmeticError
        return quick

    def _state(self) -> Iterator[Tensor]:
        """As bytes, under which NaN equals itself."""
        for tensor in (*self.parameters.values(), *self.model.buffers()):
            yield tensor.data.reshape(-1).view(torch.uint8)

    def _snapshot(self) -> list[Bytes]:
        # A CPU compares plain bytes many times as fast as it does tensors.
        return [bytearray(t.numpy().data) if t.is_cpu else t.clone() for t in self._state()]

    def _require_unchanged(self, before: list[Bytes]) -> None:
        if not all(_same(*pair) for pair in zip(before, self._state(), strict=True)):
            raise UserError(
                "the model changes its own parameters or buffers as it runs, which DP-SGD's noise "
                "would not cover; use privacy.mode = local"
            )

    def _batch(self, job: Job, rows: Rows) -> Batch:
        return to_model(take(job.data, rows), self._like)

    def _zeros(self, *rows: int) -> Tensor:
        return self._like.new_zeros(*rows, self.layout.trained, dtype=self.layout.dtype)


def _same(old: Bytes, new: Tensor) -> bool:
    return old.equal(new) if isinstance(old, Tensor) else old == new.numpy().data
