"""`fl-deploy device`: hold the connection, vet each run, and hand its requests to the worker."""

import contextlib
import logging
import queue
import threading
import time
from pathlib import Path

from deploy import children
from deploy.bundle import Bundle
from deploy.device import transfer
from deploy.device.connection import FleetConnection, TurnedAway, Untrusted
from deploy.device.inbox import Inbox
from deploy.device.policy import NotApproved, Policy, ships_code
from deploy.device.transfer import Delivery, Work
from deploy.kit import DeviceState, Kit
from deploy.storage import exclusive, write_private
from fl_app.config import RunConfig, updated
from fl_app.errors import UserError
from fl_app.messaging.refusal import shareable

log = logging.getLogger(__name__)

_SECONDS_TO_GIVE_UP = 5.0
"""How long a worker may go on with a request that the server no longer wants."""


def run_device(kit: Path, data: Path | None, state: DeviceState) -> None:
    """Run until interrupted or revoked."""
    if data and not data.exists():
        raise UserError(f"--data {data}: there is no such file or folder")
    connection = FleetConnection(Kit.read(kit), state.installation())
    with exclusive(state.lock, f"a device is already running with {state.path}"):
        inbox = Inbox(connection)
        worker = Worker(kit.absolute(), state)
        threading.Thread(target=inbox.poll, daemon=True).start()
        try:
            Agent(connection, inbox, worker, state, data and data.absolute()).run()
        finally:
            worker.end()


class Worker:
    """The process that trains. It stays warm from one request, and one run, to the next."""

    def __init__(self, kit: Path, state: DeviceState) -> None:
        self._arguments = kit, state.path
        self._start()

    def _start(self) -> None:
        self.process, self.channel = children.spawn_connected(
            "deploy.device.worker", *self._arguments
        )
        self.code_of: str | None = None
        """The run whose shipped code it has imported."""
        self.warm = False
        """Whether it has finished a request, and so its imports and the reading of its data."""

    def replace(self) -> None:
        """Kill it, if it still runs, and start another."""
        self.end()
        self._start()

    def end(self) -> None:
        """Kill it."""
        children.end(self.process)
        self.channel.close()


class Agent:
    """Takes requests in turn. It imports neither torch nor anything that a run ships."""

    def __init__(
        self,
        connection: FleetConnection,
        inbox: Inbox,
        worker: Worker,
        state: DeviceState,
        data: Path | None,
    ) -> None:
        self._connection, self._inbox, self._worker = connection, inbox, worker
        self._state, self._data = state, data
        self._run_id = 0
        self._bundle: Bundle
        self._config: RunConfig | None = None

    def run(self) -> None:
        """Serve until polling ends, and raise its reason."""
        while True:
            try:
                delivery = self._inbox.deliveries.get(timeout=2)
            except queue.Empty:
                if self._worker.process.poll() is not None:
                    self._restart(self._cause_of_death())
                continue
            if isinstance(delivery, Exception):
                raise delivery
            if delivery.ticket == self._inbox.wanted:
                # The server has moved on, or the poll will meet the same trouble.
                with contextlib.suppress(TurnedAway, Untrusted):
                    self._handle(delivery)

    def _handle(self, delivery: Delivery) -> None:
        try:
            work = self._admit(delivery)
        except (TurnedAway, Untrusted):
            raise
        except (UserError, OSError) as error:
            log.warning("refused a run: %s", error)
            transfer.decline(self._connection, delivery, shareable(error))
            return
        worker = self._worker
        if worker.code_of not in (None, work.run) or worker.process.poll() is not None:
            worker.replace()
        worker.code_of = work.run if ships_code(work.config) else None
        try:
            worker.channel.send(work)
            # To kill a worker that is still starting would only make the next one start again.
            patience = _SECONDS_TO_GIVE_UP if worker.warm else work.config.wait_timeout
            worker.warm = self._await(delivery.ticket, patience)
            if not worker.warm:
                self._restart("the server no longer waits for the worker")
        except (EOFError, ConnectionError):
            cause = self._cause_of_death()
            with contextlib.suppress(TurnedAway, Untrusted):
                transfer.decline(self._connection, delivery, cause)
            self._restart(cause)

    def _admit(self, delivery: Delivery) -> Work:
        """Check the signature, then the owner's rules, and only then write any file of a bundle."""
        if delivery.run_id != self._run_id:
            bundle = transfer.fetch_bundle(self._connection, delivery.run_id)
            bundle.verify(self._connection.kit.operator)
            self._run_id, self._bundle, self._config = delivery.run_id, bundle, None
        order, policy = self._bundle.signed.order, Policy.read_or_default(self._state.policy)
        try:
            policy.check(order.bundle, order.config, own_data=self._data is not None)
        except NotApproved:
            write_private(self._state.offered / f"{order.bundle}.zip", self._bundle.content)
            raise
        if self._config is None:
            config = self._bundle.unpack(self._state.runs / order.run / "bundle")
            self._config = updated(config, {"task.data": str(self._data)} if self._data else {})
            log.info("joined run %s, with bundle %s", order.run, order.bundle)
        return Work(delivery, order.run, self._config, policy)

    def _await(self, ticket: str, patience: float) -> bool:
        """Whether the worker finished while that was of any use."""
        wanted_at = time.monotonic()
        while not self._worker.channel.poll(0.5):
            if self._inbox.wanted == ticket:
                wanted_at = time.monotonic()
            elif time.monotonic() > wanted_at + patience:
                return False
        self._worker.channel.recv_bytes()
        return True

    def _cause_of_death(self) -> str:
        children.end(self._worker.process)
        status = self._worker.process.returncode
        hint = "; is the device out of memory?" if status == -9 else ""
        return f"the device's worker died with status {status}{hint}"

    def _restart(self, cause: str) -> None:
        log.warning("starting a new worker: %s", cause)
        self._worker.replace()
        with contextlib.suppress(UserError):
            self._inbox.announce()
