"""A group of jobs, lined up so that they take their steps together."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fl_app.tasks.examples import Rows, resolve, take, to_model
from fl_app.training.jobs import Job
from fl_app.training.seeding import seed_globals
from simulation.cohort import dropout
from strategies import randomness


class Lineup:
    """Jobs in falling order of their steps, so that those still training are always the first."""

    def __init__(self, jobs: Sequence[Job], like: Tensor) -> None:
        """Batches will have the device and the precision of `like`."""
        self.jobs, self.like = jobs, like
        self.steps = np.array([len(job.batches) for job in jobs])
        self.sizes = np.zeros((self.steps[0], len(jobs)), np.int64)
        """The size of each batch by step and client: zero once a client has finished."""
        for client, job in enumerate(jobs):
            self.sizes[: len(job.batches), client] = [len(rows) for rows in job.batches]
        self._starts = (self.sizes.T.cumsum() - self.sizes.T.ravel()).reshape(len(jobs), -1).T
        self.sources, rows = zip(
            *(resolve(job.data, np.concatenate(job.batches)) for job in jobs), strict=True
        )
        self._rows = np.concatenate(rows)
        first = self.sources[0]
        shared = type(first) is TensorDataset and all(source is first for source in self.sources)
        self.pool: TensorDataset | None = first if shared else None
        """The tensors that hold every client's examples, if there are such."""

    def batch(self, step: int, clients: Rows | slice) -> tuple[Tensor, Tensor]:
        """Inputs and targets as `[clients, examples, ...]`. A short batch repeats its last row."""
        sizes = self.sizes[step, clients, None]
        places = np.minimum(np.arange(sizes.max()), sizes - 1)
        rows = self._rows[self._starts[step, clients, None] + places]
        if self.pool is not None:
            index = torch.from_numpy(rows.ravel()).to(self.pool.tensors[0].device)
            inputs, target = (
                tensor.index_select(0, index).view(*rows.shape, *tensor.shape[1:])
                for tensor in self.pool.tensors
            )
            return to_model((inputs, target), self.like)
        batches, numbers = [], np.arange(len(self.jobs))[clients]
        for client, own, size, place in zip(numbers, rows, sizes[:, 0], places, strict=True):
            # A data set may augment its examples at random.
            seed_globals(randomness.integer("examples", *self.jobs[client].key, step))
            batch = take(self.sources[client], own[:size])
            batches.append(batch if size == len(place) else (batch[0][place], batch[1][place]))
        inputs, target = (torch.stack(tensors) for tensors in zip(*batches, strict=True))
        return to_model((inputs, target), self.like)

    @cached_property
    def seeds(self) -> Tensor:
        """Dropout's seeds, by step and client."""
        return dropout.seeds([job.key for job in self.jobs], len(self.sizes))

    @cached_property
    def corrections(self) -> Tensor | None:
        """SCAFFOLD's corrections as `[clients, trained]`, if any job has one."""
        given = [job.correction for job in self.jobs if job.correction is not None]
        if not given:
            return None
        zero = torch.zeros_like(given[0])
        rows = [zero if job.correction is None else job.correction for job in self.jobs]
        return torch.stack(rows).to(self.like)
