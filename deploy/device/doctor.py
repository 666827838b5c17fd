"""`fl-deploy doctor`: try each step of a connection, and name the first that fails."""

import socket
from collections.abc import Iterator
from contextlib import closing

from deploy.device.connection import FleetConnection, TurnedAway
from deploy.flower_internals import run_pb2
from deploy.kit import DeviceState, Kit
from deploy.wire import RELEASE, Cause
from fl_app.errors import UserError


def examine(kit: Kit, state: DeviceState) -> Iterator[str]:
    """Yield a line for each step that works. It does not disturb a running agent.

    Raises:
        UserError: the cause of the first step that fails.
    """
    yield f"the kit is {kit.name}'s, for {kit.server}"
    with closing(FleetConnection(kit, state.installation())) as connection:
        try:
            # No run has the number 0, so a server that lets us in can only say that.
            connection.post("get-run", run_pb2.GetRunRequest(run_id=0))
        except TurnedAway as refusal:
            yield "the server answers, and its certificate is valid"
            if refusal.cause != Cause.NOT_WANTED:
                raise
        except UserError:
            _resolve(kit.server.host)
            raise
    yield f"the server accepts this key, this clock and fl-app {RELEASE}"


def _resolve(host: str) -> None:
    try:
        socket.getaddrinfo(host, None)
    except socket.gaierror as error:
        raise UserError(f"unknown host: {host} does not resolve ({error.strerror})") from None
