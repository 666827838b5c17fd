"""Models and tasks that a privacy mode cannot cover."""

from torch import nn

from fl_app.errors import ConfigError
from fl_app.tasks.task import Task, overrides


def check(task: Task, model: nn.Module) -> None:
    """Refuse what would carry data past the mechanism, naming the sound alternative."""
    mode = task.config.privacy.mode
    if mode == "none":
        return
    for name, module in model.named_modules():
        mixes = mode == "record" and isinstance(module, nn.modules.batchnorm._BatchNorm)
        if mixes or getattr(module, "track_running_stats", False):
            raise ConfigError(
                f"privacy.mode = {mode}: the layer {name!r} is a {type(module).__name__}, whose "
                "statistics the mechanism does not cover; use GroupNorm or LayerNorm"
            )
        if mode == "record" and getattr(module, "max_norm", None) is not None:
            raise ConfigError(
                f"privacy.mode = record: the layer {name!r} has a max_norm, by which it changes "
                "the rows that it reads, without noise; drop that, or use privacy.mode = local"
            )
    if mode != "record":
        return
    if overrides(task, "train_step"):
        raise ConfigError(
            "privacy.mode = record: the task's own train_step would bypass DP-SGD; "
            "define its loss instead, or use privacy.mode = local"
        )
    from opacus.validators import ModuleValidator  # Seconds to import.

    for problem in ModuleValidator.validate(model.train()):
        raise ConfigError(f"privacy.mode = record: Opacus refuses the model: {problem}")
