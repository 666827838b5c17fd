"""From a config to its task and model."""

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fl_app import user_code
from fl_app.config import RunConfig
from fl_app.config.schema import is_user_code
from fl_app.errors import ConfigError
from fl_app.privacy import soundness
from fl_app.tasks.images import Digits, FashionMnist
from fl_app.tasks.task import Task
from fl_app.training.seeding import globals_kept, seed_globals
from strategies import randomness
from strategies.layout import Layout


def build_task(config: RunConfig) -> Task:
    """The task that `task.name` names. No data is read yet."""
    name = config.task.name
    if name == "digits":
        return Digits(config)
    if name == "fashion-mnist":
        return FashionMnist(config)
    if name == "table":
        from fl_app.tables.task import TableTask  # The dataframe library is slow to import.

        return TableTask(config)
    task = user_code.load(name)(config)
    if not isinstance(task, Task):
        raise ConfigError(f"task.name = {name}: must be a subclass of fl_app.Task")
    return task


def build_model(task: Task) -> nn.Module:
    """The run's first model: the same, frozen layers included, in every process."""
    name = task.config.task.model
    build = user_code.load(name) if is_user_code(name) else task.model
    with globals_kept():
        seed_globals(randomness.integer("model", task.config.seed))
        model = build()
        if not isinstance(model, nn.Module):
            raise ConfigError(f"task.model = {name}: returned {type(model).__name__}, not a module")
        if any(map(is_lazy, model.parameters())):
            if task.input_shape is None:
                raise ConfigError(f"task.model = {name}: lazy layers need the task's input_shape")
            model.eval()(torch.zeros(1, *task.input_shape, dtype=next(model.parameters()).dtype))
            model.train()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ConfigError(f"task.model = {name}: the model has no parameter to train")
    soundness.check(task, model)
    return model


def layout_of(model: nn.Module, config: RunConfig) -> Layout:
    """What travels each round. Under privacy that is no buffer, since noise would wreck it."""
    return Layout.of_module(model, buffers=not config.private)
