"""The Flower app: config, tasks, local training, the round loop and the run folder."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fl_app.tasks.task import Client, ClientData, Task

__all__ = ["Client", "ClientData", "Task"]


def __getattr__(name: str) -> Any:
    # Imported on first use: they bring torch, which `--help` must not wait for.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("fl_app.tasks.task"), name)
