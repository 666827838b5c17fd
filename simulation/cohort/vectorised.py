"""The engine for GPUs: any module that `vmap` accepts, with steps replayed from CUDA graphs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.utils.data import TensorDataset

from fl_app.tasks.task import Task
from simulation.cohort.descent import Descent
from simulation.cohort.dropout import KeyedDropout
from simulation.cohort.interception import Function, Interception
from simulation.cohort.lineup import Lineup
from simulation.cohort.replay import Replay
from simulation.cohort.trainer import Unbatchable
from strategies.layout import Layout, Weights
from strategies.matrix import Dense, Matrix

_MOST_CLIENTS = 1024
_CPU_MEMORY = 1 << 30
# A client's weights, two moments and correction, as stored and as gathered for a step, its
# gradient in parts and whole, and its update.
_COPIES = 12


class Vectorised:
    """Trains a stack of models. Clients with batches of one size take a step together.

    Nothing is padded, so layers that mix a batch's examples, such as BatchNorm, stay right.
    """

    name = "vmap over the module"

    def __init__(
        self, task: Task, model: nn.Module, layout: Layout, descent: Descent, inputs: Tensor
    ) -> None:
        self.task, self.model, self.layout, self.descent = task, model, layout, descent
        self.device = inputs.device
        # The device's whole memory, since what is free would make the groups differ between runs.
        cuda = self.device.type == "cuda"
        memory = torch.cuda.get_device_properties(self.device).total_memory if cuda else _CPU_MEMORY
        self.budget = memory // 4
        self.first_buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self.example_bytes = 3 * self._saved_bytes(inputs) / len(inputs)
        self.origin = torch.zeros(layout.trained, dtype=layout.dtype, device=self.device)
        self._pool: tuple[TensorDataset, TensorDataset] | None = None
        self._allocate(0, corrected=False)

    def _saved_bytes(self, inputs: Tensor) -> int:
        """The activations that autograd keeps for one batch."""
        own, saved = {p.data_ptr() for p in self.model.parameters()}, [inputs.nbytes]

        def count(tensor: Tensor) -> Tensor:
            saved.append(0 if tensor.data_ptr() in own else tensor.nbytes)
            return tensor.detach()

        buffers = {name: buffer.clone() for name, buffer in self.first_buffers.items()}
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            functional_call(self.model, buffers, inputs)
        return sum(saved)

    def width(self, batch: int) -> int:
        each = _COPIES * self.layout.nbytes + batch * self.example_bytes
        return max(1, min(_MOST_CLIENTS, int(self.budget / each)))

    def _allocate(self, clients: int, corrected: bool) -> None:
        """Make the tensors that graphs refer to. Their last row is nobody's, to be written over."""
        self.values = self.origin.repeat(clients + 1, 1)
        self.moments = self.descent.moments(self.values)
        self.corrections = torch.zeros_like(self.values) if corrected else None
        self.buffers = {n: torch.stack([b] * (clients + 1)) for n, b in self.first_buffers.items()}
        self.totals = self.origin.new_zeros(clients + 1)
        self.replay = Replay(self._step, self.device)

    @torch.no_grad()
    def train(self, weights: Weights, lineup: Lineup) -> tuple[Matrix, Tensor]:
        count, corrections = len(lineup.jobs), lineup.corrections
        weights = {name: tensor.to(self.device) for name, tensor in weights.items()}
        if count >= len(self.values) or (corrections is None) != (self.corrections is None):
            self._allocate(_rounded(count), corrections is not None)
        for name, view in self.layout.split(self.origin).items():
            view.copy_(weights[name])
        self.values[:], self.moments[:], self.totals[:] = self.origin, 0, 0
        for name, buffer in self.buffers.items():
            buffer[:] = weights.get(name, self.first_buffers[name])
        if self.corrections is not None and corrections is not None:
            self.corrections[:count] = corrections
        lineup.pool = self._resident(lineup.pool)
        self.model.train()

        nobody = len(self.values) - 1
        for step, sizes in enumerate(lineup.sizes):
            for size in np.unique(sizes[sizes > 0]):
                # Stand-ins round the number of clients up, so that few shapes need a graph.
                own = np.flatnonzero(sizes == size)
                clients = np.resize(own, _rounded(len(own)))
                rows = torch.from_numpy(
                    np.where(np.arange(len(clients)) < len(own), clients, nobody)
                )
                number = torch.tensor(step + 1, dtype=torch.float32)
                arguments = (number, lineup.seeds[step, clients], *lineup.batch(step, clients))
                self.replay(rows, *arguments, rehearsal=torch.full_like(rows, nobody))

        updates = self.origin.new_empty(count, self.layout.size)
        torch.sub(self.values[:count], self.origin, out=updates[:, : self.layout.trained])
        for name, view in self.layout.split(updates).items():
            if name in self.buffers:
                view.copy_(self.buffers[name][:count] - weights[name])
        return Dense(updates), self.totals[:count]

    def _step(self, rows: Tensor, number: Tensor, seeds: Tensor, *batch: Tensor) -> None:
        values, moments = self.values[rows], self.moments[:, rows].contiguous()
        buffers = {name: buffer[rows] for name, buffer in self.buffers.items()}
        parameters = {n: v.detach().requires_grad_() for n, v in self.layout.split(values).items()}
        with torch.enable_grad():
            losses = vmap(self._loss)(parameters | buffers, seeds, *batch)
            gradients = torch.autograd.grad(losses.sum(), list(parameters.values()))
        gradient = torch.cat([part.reshape(len(rows), -1) for part in gradients], 1)
        correction = None if self.corrections is None else self.corrections[rows]
        self.descent.step(values, gradient, self.origin, moments, number, correction)
        self.values[rows], self.moments[:, rows] = values, moments
        self.totals[rows] += losses.flatten()
        for name, buffer in self.buffers.items():
            buffer[rows] = buffers[name]

    def _loss(self, tensors: Weights, seed: Tensor, inputs: Tensor, target: Tensor) -> Tensor:
        with KeyedDropout(seed), _Embeddings():
            return self.task.loss(functional_call(self.model, tensors, inputs), target)

    def _resident(self, pool: TensorDataset | None) -> TensorDataset | None:
        """The clients' shared examples on the device, where they stay, if they fit."""
        if pool is None or sum(t.nbytes for t in pool.tensors) > self.budget:
            return pool
        if self._pool is None or self._pool[0] is not pool:
            self._pool = pool, TensorDataset(*(t.to(self.device) for t in pool.tensors))
        return self._pool[1]


class _Embeddings(Interception):
    """Keeps padding rows still. `vmap` joins the clients' tables, and spares only the first's."""

    def call(self, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func is not F.embedding:
            return func(*args, **kwargs)
        if kwargs["max_norm"] is not None or kwargs["scale_grad_by_freq"] or kwargs["sparse"]:
            raise Unbatchable("an embedding has max_norm, scale_grad_by_freq or sparse")
        (indices, table), padding = args, kwargs["padding_idx"]
        rows = func(indices, table)
        if padding is None:
            return rows
        return torch.where((indices == padding % len(table))[..., None], rows.detach(), rows)


def _rounded(count: int) -> int:
    """`count` rounded up to three significant bits."""
    unit = 1 << max(0, count.bit_length() - 3)
    return math.ceil(count / unit) * unit
