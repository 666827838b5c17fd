"""Choosing a trainer from a model's structure: never from its name, and never by a timing."""

import copy
import pickle
import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_map_only

from fl_app.errors import ConfigError, describe
from fl_app.tasks.examples import take, to_model
from fl_app.tasks.task import Task, forward, overrides
from fl_app.training.jobs import Job, Trainer
from fl_app.training.per_client import PerClientTrainer
from fl_app.training.seeding import seed_globals
from simulation.cohort.chain import Chain
from simulation.cohort.descent import Descent
from simulation.cohort.dropout import KeyedDropout
from simulation.cohort.kernels import Kernels, KernelTrainer
from simulation.cohort.lineup import Lineup
from simulation.cohort.recognition import buffers_kept
from simulation.cohort.trainer import CohortTrainer, Engine, Unbatchable
from simulation.cohort.vectorised import Vectorised
from strategies.layout import Layout

# Loose enough for a GPU's TF32 convolutions and for a rectifier that rounds to the other side of
# zero. A layer that was misread is off by about its whole gradient.
_TOLERANCE = 0.02


def choose_trainer(
    task: Task, model: nn.Module, layout: Layout, sample: Job
) -> tuple[Trainer, str]:
    """The trainer for a run, and a line that says which it is and why.

    The model is on its device, and `sample` is a typical client's job.
    """
    reference, wanted = PerClientTrainer(task, model, layout), task.config.train.trainer
    if wanted == "per-client":
        return reference, "per-client trainer, as train.trainer asks"
    like = next(parameter for parameter in model.parameters() if parameter.requires_grad).data
    # On a CPU, vmap is no faster than a loop over the clients.
    kinds: list[type[Chain | Vectorised]] = [Chain] if like.is_cpu else []
    if wanted == "cohort" or not like.is_cpu:
        kinds.append(Vectorised)
    for kind in kinds:
        try:
            engine = checked_engine(kind, task, model, layout, sample)
        except Exception as error:  # The user's model can fail under an engine in any way.
            reason = str(error) if isinstance(error, Unbatchable) else describe(error)[:200]
        else:
            trainer = CohortTrainer(engine, like, len(sample.batches[0]), reference)
            return trainer, f"cohort trainer, {trainer.width} clients at once: {engine.name}"
    if wanted == "cohort":
        raise ConfigError(
            f"train.trainer = cohort: this model cannot be batched ({reason}); use auto"
        )
    if like.is_cpu and not overrides(task, "train_step"):
        _try_channels_last(task, model, sample)
        with suppress(Exception):  # Training will report it, for the clients whom it concerns.
            if (kernels := Kernels(lambda: _rehearse(task, model, sample))).useful:
                reference = KernelTrainer(task, model, layout, kernels)
    return reference, f"per-client trainer, since the model is not batched here: {reason}"


def checked_engine(
    kind: type[Chain | Vectorised], task: Task, model: nn.Module, layout: Layout, sample: Job
) -> Engine:
    """An engine for the model, once its step on the sample has matched the module's own."""
    if overrides(task, "train_step"):
        raise Unbatchable("the task has its own train_step")
    parameters = list(model.parameters())
    if any(parameter.dtype is not layout.dtype for parameter in parameters):
        raise Unbatchable("its parameters are not all float32 or all float64")
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in parameters):
        raise Unbatchable("a parameter has a hook on its gradient")
    torch.manual_seed(0)  # A data set may augment its examples at random.
    inputs, target = to_model(take(sample.data, sample.batches[0]), parameters[0])
    if not isinstance(inputs, Tensor):
        raise Unbatchable("its input is not one tensor")
    data = torch.utils.data.TensorDataset(inputs, target)
    job = replace(sample, data=data, batches=[np.arange(len(inputs))], correction=None)
    lineup = Lineup([job, job], parameters[0].data)

    model.train()
    unseen = _python_state(task, model)
    with buffers_kept(model):
        probe = kind(task, model, layout, Descent(rate=1.0), inputs)
        updates, _ = probe.train(layout.tensors(model), lineup)
        expected = _module_step(task, model, layout, (inputs, target), lineup.seeds[0, 0])
    if _python_state(task, model) != unseen:
        raise Unbatchable("its forward pass counts its calls or draws numbers outside torch")
    found, weights = layout.split(updates.dense()[1]), layout.tensors(model)
    floor = 1e-3 * expected[: layout.trained].norm()
    for name, change in layout.split(expected).items():
        rounding = 1e-6 * weights[name].to(change).norm()
        if not (found[name] - change).norm() <= _TOLERANCE * change.norm() + floor + rounding:
            raise Unbatchable(f"a batched step moves {name} otherwise than the module does")
    return kind(task, model, layout, Descent.of(task.config), inputs)


def _try_channels_last(task: Task, model: nn.Module, sample: Job) -> None:
    """Lay kernels out as oneDNN wants them, unless the model's views cannot follow."""
    if nn.Conv2d not in map(type, model.modules()):
        return
    try:
        trial = _channels_last(copy.deepcopy(model))
        inputs = _rehearse(task, trial, sample)
        forward(trial.eval(), inputs)
    except Exception:  # Whatever it was, the model is left as its author wrote it.
        return
    _channels_last(model)


def _rehearse(task: Task, model: nn.Module, sample: Job) -> object:
    """Go forward and back on the sample's first batch, whose inputs are returned."""
    seed_globals(0)  # A data set may augment its examples at random.
    inputs, target = to_model(take(sample.data, sample.batches[0]), next(model.parameters()))
    model.zero_grad()
    with buffers_kept(model):
        task.loss(forward(model.train(), inputs), target).backward()
    return inputs


def _channels_last(model: nn.Module) -> nn.Module:
    for layer in model.modules():
        if type(layer) is nn.Conv2d:
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return model


def _python_state(task: Task, model: nn.Module) -> object:
    """What can make one step differ from the next without showing in torch's calls."""
    values = (value for owner in (task, *model.modules()) for value in vars(owner).values())
    numbers = [repr(value) for value in values if isinstance(value, int | float)]
    return numbers, random.getstate(), pickle.dumps(np.random.get_state())


def _module_step(
    task: Task, model: nn.Module, layout: Layout, batch: tuple[Tensor, Tensor], seed: Tensor
) -> Tensor:
    """The flat update after a step of size 1, by the module itself and autograd."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with KeyedDropout(seed.to(batch[0].device)):
        output = functional_call(model, buffers, batch[0].clone())
    generator = torch.get_rng_state()
    if task.loss(tree_map_only(Tensor, Tensor.detach, output), batch[1]).requires_grad:
        raise Unbatchable("its loss reads parameters, not the output alone")
    if not torch.equal(generator, torch.get_rng_state()):
        raise Unbatchable("its loss draws random numbers")
    loss = task.loss(output, batch[1])
    gradients = torch.autograd.grad(loss, list(trained.values()))
    moved = {n: p.data - g for (n, p), g in zip(trained.items(), gradients, strict=True)}
    update = batch[0].new_empty(layout.size, dtype=layout.dtype)
    layout.subtract(moved | buffers, layout.tensors(model), out=update)
    return update
