"""Workers on Ray actors. A worker that dies is replaced, and its work is redone.

Torch is imported late, so that the actors can import it while the driver does.
"""

import contextlib
import heapq
import itertools
import re
import socket
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fl_app import user_code
from fl_app.errors import UserError, describe
from simulation import patience
from simulation.backends import Item, Method, Result, Shared
from simulation.ray_actor import Actor
from simulation.ray_session import capacity, ray, ray_session

if TYPE_CHECKING:
    from fl_app.tasks.task import Task

_TRIES = 3
# Each actor holds a copy of torch, so on a large machine the rest wait until there is work.
_FIRST_ACTORS = 4


@dataclass(eq=False)
class _Slot:
    """The driver's notes on one actor."""

    actor: Any
    scratch: Path
    near: bool | None = None
    """Whether it can read the driver's files. None until it has started."""
    run: object = None
    """The run whose task it holds."""
    item: int | None = None
    """The item of the current `map` that it is working on."""


class RayBackend:
    """One actor a core, or a GPU. Each item goes to whichever is free."""

    def __init__(self, resources: Mapping[str, float], scratch: Path) -> None:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self.distributed = any(n["NodeManagerHostname"] != socket.gethostname() for n in nodes)
        cpus = resources.get("num_cpus", 1)
        gpus = resources.get("num_gpus", int(any(n["Resources"].get("GPU") for n in nodes)))
        self._most = capacity(cpus, gpus)
        self._remote = ray.remote(num_cpus=cpus, num_gpus=gpus)(Actor)
        self._scratch, self._failures = scratch, Counter[int | None]()
        self._idle: list[_Slot] = []
        self._busy: dict[Any, _Slot] = {}
        self._grow(_FIRST_ACTORS)

    def prepare(self, task: "Task", state: Path) -> None:
        from simulation.parcels import pack

        try:
            shared = ray.put(pack(task))
        except Exception as error:  # Whatever the user's objects raise when they are pickled.
            raise UserError(
                f"the task cannot be sent to Ray's workers ({describe(error)}); "
                "open files in client_data and not in load, or use the inline back end"
            ) from error
        self._run = [shared, user_code.references(task.config), state.absolute()]
        self._patience = task.config.wait_timeout

    def map(
        self, method: Method[Shared, Item, Result], shared: Shared, items: Sequence[Item]
    ) -> Iterator[Result]:
        from simulation.parcels import pack

        for slot in self._busy.values():  # An earlier map may have been given up.
            slot.item = None
        self._failures.clear()
        parcels: dict[bool, Any] = {}

        def send(slot: _Slot, number: int) -> None:
            if (near := bool(slot.near)) not in parcels:
                parcel = pack(shared, self._scratch / "shared" if near else None)
                parcels[near] = parcel if parcel.file else ray.put(parcel)
            run = None if slot.run is self._run else self._run
            slot.run, slot.item = self._run, number
            self._busy[slot.actor.call.remote(run, method, parcels[near], items[number])] = slot

        waiting, done = list(range(len(items))), dict[int, Result]()
        for due in range(len(items)):
            while due not in done:
                self._grow(len(items))
                # Results that wait for their turn take memory, so none runs far ahead.
                while self._idle and waiting and waiting[0] < due + 2 * self._most:
                    send(self._idle.pop(), heapq.heappop(waiting))
                self._receive(waiting, done)
            yield done.pop(due)

    def close(self) -> None:
        """End the actors: Ray itself may outlive this back end."""
        for slot in itertools.chain(self._idle, self._busy.values()):
            ray.kill(slot.actor)

    def _grow(self, count: int) -> None:
        for _ in range(min(count, self._most) - len(self._idle) - len(self._busy)):
            slot = _Slot(self._remote.remote(), Path(tempfile.mkdtemp(dir=self._scratch)))
            node = ray.get_runtime_context().get_node_id()
            self._busy[slot.actor.start.remote(Path.cwd(), node, slot.scratch)] = slot

    def _receive(self, waiting: list[int], done: dict[int, Any]) -> None:
        """Wait for one actor, and put its item in `done` or, if it died, back in `waiting`."""
        working = any(slot.near is not None for slot in self._busy.values())
        ready, _ = ray.wait(list(self._busy), timeout=None if working else self._patience)
        if not ready:
            raise UserError(
                f"Ray started no worker in {self._patience:g} s: its nodes are down or in use; "
                "free some, or raise wait-timeout"
            )
        slot = self._busy.pop(ready[0])
        try:
            reply = ray.get(ready[0])
        except ray.exceptions.RayError as error:
            self._bury(slot, error)
            if slot.item is not None:
                heapq.heappush(waiting, slot.item)
            # Its node may have taken others with it, which must not use up the item's tries.
            while self._idle:
                other = self._idle.pop()
                other.item = None
                self._busy[other.actor.__ray_ready__.remote()] = other
            return
        self._idle.append(slot)
        if slot.near is None:
            slot.near = reply
        elif isinstance(reply, Exception):
            slot.run = None
            if slot.item is not None:
                raise reply
        elif slot.item is not None:
            done[slot.item] = reply.open()

    def _bury(self, slot: _Slot, error: Exception) -> None:
        """Raise if there is no hope that another actor will fare better."""
        ray.kill(slot.actor)
        file = slot.scratch / "last-words"
        words = file.read_text(errors="replace") if file.exists() else ""
        places = re.findall(r'File "(.*)", line (\d+)', words)
        place = patience.place(reversed(places))
        if words.startswith("Timeout") and slot.item is not None:
            raise UserError(
                f"a worker did not end its work in time{place}; "
                "if it is only slow, raise round-timeout"
            ) from None
        self._failures[slot.item] += 1
        if self._failures[slot.item] < _TRIES * (self._most if slot.item is None else 1):
            return
        if words:
            cause = words.splitlines()[0].removeprefix("Fatal Python error: ") + place
        elif isinstance(error, ray.exceptions.RayTaskError) or slot.near is None:
            cause = str(error).strip().splitlines()[-1]
        else:
            cause = "it exited or was killed, perhaps for want of memory"
        raise UserError(f"a worker died {_TRIES} times: {cause}") from None


@contextlib.contextmanager
def ray_backend(
    init_args: Mapping[str, Any], resources: Mapping[str, float]
) -> Iterator[RayBackend]:
    """Start Ray, or join a cluster, for the length of a block."""
    with (
        tempfile.TemporaryDirectory(prefix="fl-app-", ignore_cleanup_errors=True) as scratch,
        ray_session(init_args),
        contextlib.closing(RayBackend(resources, Path(scratch))) as backend,
    ):
        yield backend
