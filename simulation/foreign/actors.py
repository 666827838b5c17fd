"""Workers that are Ray actors.

Ray starts them, gives them their resources and restarts them. On this machine the messages
themselves go through a Unix socket: a Ray call costs more than training a small client does.
"""

import contextlib
import gc
import io
import os
import pickle
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

from flwr.clientapp import ClientApp

from fl_app.errors import UserError
from simulation.flower_private import ErrorCode, act_as
from simulation.foreign.parcels import Parcel
from simulation.foreign.project import Project, load_app, put_first
from simulation.foreign.worker import Answer, error_reply, handle
from simulation.ray_session import capacity, ray, ray_session, restore_home

Request = tuple[bytes, list[bytes | None], Parcel]
"""A message, with None for an array that is the same as in the message before, and a context."""

_CONNECT_SECONDS = 60


class ClientActor:
    """One process that runs the ClientApp for any node.

    Only built-in types reach it, since the app may hide the packages that ours are in.
    """

    def __init__(self, folder: Path, reference: str, cwd: Path, run_id: int, threads: int) -> None:
        restore_home()
        os.environ["OMP_NUM_THREADS"] = str(threads)
        with contextlib.suppress(OSError):  # Another machine of a cluster need not have it.
            os.chdir(cwd)
        act_as(run_id, 0)
        put_first(folder)
        self._arrays: list[bytes] = []
        self._failure = None
        try:
            self._app = load_app(reference, ClientApp)
        except UserError as error:
            self._failure = str(error)
        # Otherwise each full collection walks through the whole of the app's ML framework.
        gc.freeze()

    def failure(self) -> str | None:
        """Why the app could not be loaded, if so."""
        return self._failure

    def answer(self, request: Request) -> Answer:
        """Run the ClientApp on one message."""
        message, arrays, context = request
        self._arrays = [self._arrays[i] if new is None else new for i, new in enumerate(arrays)]
        return handle(self._app, (message, self._arrays), context)

    def serve(self, address: str) -> None:
        """Answer the requests that come through a socket, until it is closed."""
        with socket.socket(socket.AF_UNIX) as link, contextlib.suppress(EOFError, ConnectionError):
            link.connect(address)
            stream = link.makefile("rwb")
            while True:
                _send(stream, self.answer(pickle.load(stream)))


class RayWorker:
    """A `Worker` on one actor, which gets a round's model once however many nodes it serves."""

    def __init__(self, actor: Any, *, local: bool) -> None:
        self._actor, self._local = actor, local
        self._stream: io.BufferedRWPair | None = None
        self._held: dict[int, bytes] = {}

    def __call__(self, message: Parcel, context: Parcel) -> Answer:
        pickled, arrays = message
        news = [None if self._held.get(i) is array else array for i, array in enumerate(arrays)]
        self._held = dict(enumerate(arrays))
        try:
            return self._ask((pickled, news, context))
        except (ray.exceptions.RayError, OSError, EOFError, pickle.UnpicklingError):
            self._held, self._stream = {}, None
            self.failure()
            reason = "The ClientApp's process ended"
            return error_reply(message, ErrorCode.CLIENT_APP_CRASHED, reason), None

    def failure(self) -> str | None:
        """Wait until the actor has started, or started again; then, why it cannot work, if so."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        while True:
            try:
                return cast(str | None, ray.get(self._actor.failure.remote()))
            except ray.exceptions.RayError as error:
                restarting = isinstance(error, ray.exceptions.ActorUnavailableError)
                if not restarting or time.monotonic() > deadline:
                    return "the ClientApp's process ends while it is being loaded"
                time.sleep(0.1)

    def stop(self) -> None:
        """End the actor, also in the middle of a message."""
        ray.kill(self._actor)

    def _ask(self, request: Request) -> Answer:
        if not self._local:
            return cast(Answer, ray.get(self._actor.answer.remote(request)))
        self._stream = self._stream or self._connect()
        _send(self._stream, request)
        return cast(Answer, pickle.load(self._stream))

    def _connect(self) -> io.BufferedRWPair:
        # Only this user can enter the folder, and it is gone once the actor has connected.
        with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"{folder}/link")
            listener.listen()
            listener.settimeout(_CONNECT_SECONDS)
            self._actor.serve.remote(listener.getsockname())
            with listener.accept()[0] as link:
                return link.makefile("rwb")


@contextlib.contextmanager
def ray_workers(
    project: Project,
    run_id: int,
    nodes: int,
    resources: Mapping[str, float],
    init_args: Mapping[str, Any],
) -> Iterator[list[RayWorker]]:
    """As many workers as fit, each with `resources`. They load the app while the caller goes on."""
    cpus, gpus, cwd = resources.get("num_cpus", 1), resources.get("num_gpus", 0), Path.cwd()
    with ray_session(init_args):
        count = min(capacity(cpus, gpus), nodes)
        actor = ray.remote(num_cpus=cpus, num_gpus=gpus, max_restarts=-1)(ClientActor)
        arguments = project.folder, project.client_app, cwd, run_id, max(1, int(cpus))
        machines = sum(machine["Alive"] for machine in ray.nodes())
        local = machines == 1 and init_args.get("address") in (None, "local")
        workers = [RayWorker(actor.remote(*arguments), local=local) for _ in range(count)]
        try:
            yield workers
        finally:
            for worker in workers:
                worker.stop()


def _send(stream: io.BufferedRWPair, value: object) -> None:
    pickle.dump(value, stream, protocol=5)
    stream.flush()
