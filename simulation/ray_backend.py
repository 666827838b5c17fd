"""Workers on Ray actors. A worker that dies is replaced, and its work is redone."""

import contextlib
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fl_app import user_code
from fl_app.errors import ConfigError, UserError, describe
from fl_app.tasks.task import Task
from simulation.backends import Item, Result, Shared
from simulation.ray_session import ray, ray_session, restore_home
from simulation.worker import Worker

_MOST_ITEMS_A_CALL = 8
_TRIES = 3


class _Actor:
    """Holds the worker of the latest run. A restarted actor builds it again from any call."""

    def __init__(self, folder: str) -> None:
        restore_home()
        with contextlib.suppress(OSError):  # Another node of a cluster may not have it.
            os.chdir(folder)
        _share_tensors()
        torch.set_num_threads(1)
        self._run: object = None

    def call(
        self, run: list[Any], method: Callable[..., Any], shared: object, items: Sequence[object]
    ) -> list[object] | UserError | OSError:
        task, references, state = run
        try:
            if self._run != task:
                for reference in references:  # The task's class may be in one of these.
                    user_code.load(reference)
                self._worker, self._run = Worker(ray.get(task), state), task
            return [method(self._worker, shared, item) for item in items]
        except (UserError, OSError) as error:
            return error


class RayBackend:
    """One actor a core, or a GPU."""

    def __init__(self, resources: Mapping[str, float]) -> None:
        cluster = ray.cluster_resources()
        cpus = resources.get("num_cpus", 1)
        gpus = resources.get("num_gpus", 1 if cluster.get("GPU") else 0)
        count = min(cluster.get("CPU", 0) // cpus, cluster.get("GPU", 0) // gpus if gpus else 1e9)
        if not count:
            raise ConfigError(f"client_resources: no Ray node has {cpus} CPUs and {gpus} GPUs")
        actor = ray.remote(num_cpus=cpus, num_gpus=gpus)(_Actor)
        self._start = lambda: actor.remote(str(Path.cwd()))
        self._actors = [self._start() for _ in range(int(count))]

    def prepare(self, task: Task, state: Path) -> None:
        try:
            shared = ray.put(task)
        except TypeError as error:
            raise UserError(
                f"the task cannot be sent to Ray's workers ({describe(error.__cause__ or error)}); "
                "open files in client_data and not in load, or use the inline back end"
            ) from error
        self._run = [shared, user_code.references(task.config), state.absolute()]

    def map(
        self,
        method: Callable[[Worker, Shared, Item], Result],
        shared: Shared,
        items: Sequence[Item],
    ) -> Iterator[Result]:
        step = max(1, min(_MOST_ITEMS_A_CALL, math.ceil(len(items) / len(self._actors))))
        stored = ray.put(shared)
        pending: deque[tuple[int, Sequence[Item], Any]] = deque()

        def send(slot: int, part: Sequence[Item]) -> Any:
            return self._actors[slot].call.remote(self._run, method, stored, part)

        def receive() -> list[Result]:
            slot, part, reply = pending.popleft()
            for attempt in range(_TRIES):
                try:
                    results = ray.get(reply)
                except ray.exceptions.RayError as error:
                    if attempt == _TRIES - 1:
                        raise UserError(
                            f"a worker died {_TRIES} times: {describe(error)}"
                        ) from None
                    self._actors[slot] = self._start()
                    reply = send(slot, part)
                else:
                    break
            if isinstance(results, Exception):
                raise results
            return list(results)

        for number, start in enumerate(range(0, len(items), step)):
            slot, part = number % len(self._actors), items[start : start + step]
            pending.append((slot, part, send(slot, part)))
            if len(pending) >= 2 * len(self._actors):
                yield from receive()
        while pending:
            yield from receive()


@contextlib.contextmanager
def ray_backend(
    init_args: Mapping[str, Any], resources: Mapping[str, float]
) -> Iterator[RayBackend]:
    """Start Ray, or join a cluster, for the length of a block."""
    with ray_session(init_args):
        _share_tensors()
        try:
            yield RayBackend(resources)
        finally:
            ray.util.deregister_serializer(Tensor)


def _share_tensors() -> None:
    """Send tensors as NumPy arrays, which every process on a node reads in shared memory."""
    ray.util.register_serializer(Tensor, serializer=_to_bytes, deserializer=_to_tensor)


def _to_bytes(tensor: Tensor) -> tuple[object, torch.dtype, torch.Size]:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return flat.view(torch.uint8).numpy(), tensor.dtype, tensor.shape


def _to_tensor(parts: tuple[Any, torch.dtype, torch.Size]) -> Tensor:
    data, dtype, shape = parts
    if not len(data):
        return torch.empty(shape, dtype=dtype)
    with warnings.catch_warnings(action="ignore"):  # Torch has no read-only tensors, and says so.
        return torch.from_numpy(data).view(dtype).view(shape)
