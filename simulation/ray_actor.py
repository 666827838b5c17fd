"""What runs in a Ray worker. The driver starts actors before it has imported torch."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_app import user_code
from fl_app.errors import UserError
from simulation import patience
from simulation.allocator import keep_freed_memory
from simulation.imports import uncollected
from simulation.ray_session import ray, restore_home

if TYPE_CHECKING:
    from simulation.parcels import Parcel


class Actor:
    """Holds the worker of the latest run."""

    def start(self, folder: Path, node: str, scratch: Path) -> bool:
        """Settle in `folder`, and say whether `scratch`, on the driver's `node`, is in reach."""
        restore_home()
        with uncollected():
            import torch

            import simulation.parcels
            import simulation.worker  # noqa: F401
        with contextlib.suppress(OSError):  # Another node of a cluster may not have it.
            os.chdir(folder)
        torch.set_num_threads(1)
        keep_freed_memory()
        near = ray.get_runtime_context().get_node_id() == node and os.access(scratch, os.W_OK)
        self._outbox = scratch / "result" if near else None
        patience.watch(scratch / "last-words" if near else None)
        return near

    def call(
        self, run: list[Any] | None, method: Callable[..., Any], shared: "Parcel", item: object
    ) -> "Parcel | UserError | OSError":
        """`method(worker, shared, item)`, on a new worker if a `run` is given."""
        from simulation.parcels import pack
        from simulation.worker import Worker

        try:
            if run:
                task, references, state = run
                with patience.blamed("loading the task on a worker"):
                    for reference in references:  # The task's class may be in one of these.
                        user_code.load(reference)
                    self._worker = Worker(ray.get(task).open(), state)
            return pack(method(self._worker, shared.open(), item), self._outbox)
        except (UserError, OSError) as error:
            return error
