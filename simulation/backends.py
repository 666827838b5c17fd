"""Where virtual clients run: on Ray actors, or in this process. Opening Ray needs no torch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from fl_app.errors import ConfigError
from simulation.backend_config import client_resources

if TYPE_CHECKING:
    from fl_app.tasks.task import Task
    from simulation.worker import Worker

Shared = TypeVar("Shared")
Item = TypeVar("Item")
Result = TypeVar("Result")
Method = Callable[["Worker", Shared, Item], Result]

# NVIDIA's driver, AMD's, and that of Linux under Windows.
_GPU_DRIVERS = "/proc/driver/nvidia", "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"


class Backend(Protocol):
    """Workers that serve one run after another."""

    distributed: bool
    """Whether some are on other machines."""

    def prepare(self, task: "Task", state: Path) -> None:
        """Give the workers a new run's loaded task, and its folder for clients' state."""

    def map(
        self, method: Method[Shared, Item, Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        """`method(worker, shared, item)` for each item on any worker, in the items' order."""


class Inline:
    """One worker, in this process."""

    distributed = False

    def prepare(self, task: "Task", state: Path) -> None:
        from simulation.worker import Worker

        self._worker = Worker(task, state)

    def map(
        self, method: Method[Shared, Item, Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        return (method(self._worker, shared, item) for item in items)


@contextmanager
def open_backend(
    name: str | None = None, backend_config: Mapping[str, Any] | None = None
) -> Iterator[Backend]:
    """`ray` or `inline`. By default Ray, unless this machine has one GPU and no cluster is named.

    Args:
        backend_config: Flower's `init_args` for Ray, and `client_resources` for each worker.
    """
    options = dict(backend_config or {})
    if name not in (None, "ray", "inline"):
        raise ConfigError(f"backend = {name!r}: must be ray or inline")
    resources = client_resources(options)
    if name == "inline" or (name is None and not options and _has_one_gpu()):
        yield Inline()
        return
    from simulation.ray_backend import ray_backend  # The inline back end works without Ray.

    with ray_backend(options.get("init_args", {}), resources) as pool:
        yield pool


def _has_one_gpu() -> bool:
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return False
    import torch

    return torch.cuda.device_count() == 1
