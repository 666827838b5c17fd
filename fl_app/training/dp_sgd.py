"""DP-SGD (Abadi et al. 2016): the trainer of `record` privacy."""

from collections.abc import Callable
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
        steps = steps_an_epoch(config, job.count)
        for step in range(steps * config.train.epochs):
            rows = np.array(
                self._noise.poisson_sample(job.count, 1 / steps, "batch", job.key, step)
            )
            # Dropout's masks follow an example's place in the batch, so they must be secret too.
            seed_globals(int(self._noise.generator("dropout", job.key, step).integers(2**63)))
            total, before = self._zeros(), [tensor.clone() for tensor in self._state()]
            for start in range(0, len(rows), self._micro):
                method.add(self._batch(job, rows[start : start + self._micro]), self._clip, total)
            self._require_unchanged(before)
            deviation = job.noise_multiplier * self._clip
            # Over the expected size of a batch: its true size is secret.
            mean = self._noise.added(total, deviation, "step", job.key, step).mul_(
                steps / job.count
            )
            for name, gradient in self.layout.split(mean).items():
                self.parameters[name].grad = gradient.to(self.parameters[name].dtype)
            optimizer.step()

    def _checked_method(self, job: Job) -> OneByOne:
        """The quick method if it gives the reference's answer here, and else the reference."""
        if self._method is None and job.count >= _PROBE_EXAMPLES:
            self._method, before = self._reference, [tensor.clone() for tensor in self._state()]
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
        quick.add(batch, 1e-6, found)
        self._reference.add(batch, 1e-6, expected)
        tolerance = max(1e-3, 4 * torch.finfo(self._like.dtype).eps)
        if not (found - expected).norm() < tolerance * expected.norm():
            raise ArithmeticError
        return quick

    def _state(self) -> list[Tensor]:
        return [*(p.data for p in self.parameters.values()), *self.model.buffers()]

    def _require_unchanged(self, before: list[Tensor]) -> None:
        pairs = zip(before, self._state(), strict=True)
        # As bytes, under which NaN equals itself.
        if not all(torch.equal(*(t.reshape(-1).view(torch.uint8) for t in pair)) for pair in pairs):
            raise UserError(
                "the model changes its own parameters or buffers as it runs, which DP-SGD's noise "
                "would not cover; use privacy.mode = local"
            )

    def _batch(self, job: Job, rows: Rows) -> Batch:
        return to_model(take(job.data, rows), self._like)

    def _zeros(self, *rows: int) -> Tensor:
        return self._like.new_zeros(*rows, self.layout.trained, dtype=self.layout.dtype)
