"""The node's side of a message: running the ClientApp."""

import sys
import traceback
from collections.abc import Callable

from flwr.app import Error, Message
from flwr.clientapp import ClientApp

from simulation.flower_private import ErrorCode
from simulation.foreign.parcels import Parcel, pack, unpack

Answer = tuple[Parcel, Parcel | None]
"""A reply, and the node's context or None to keep the old one."""
Worker = Callable[[Parcel, Parcel], Answer]
"""What answers a message, given its node's context."""


def handle(app: ClientApp, message: Parcel, context: Parcel) -> Answer:
    """A `Worker`. What the app raises becomes an error reply, and leaves the state as it was."""
    try:
        node = unpack(context)
        reply = app(unpack(message), node)
        if not isinstance(reply, Message):
            raise TypeError(f"the ClientApp returned {type(reply).__name__}, not a Message")
        return pack(reply), pack(node)
    except (Exception, SystemExit) as error:
        traceback.print_exc(file=sys.stderr)
        reason = f"{type(error)}:<'{error}'>"
        return error_reply(message, ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), None


def error_reply(message: Parcel, code: int, reason: str) -> Parcel:
    """The reply that says that a message could not be handled."""
    return pack(Message(Error(code, reason), reply_to=unpack(message)))
