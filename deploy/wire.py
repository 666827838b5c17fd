"""What our agent and server add to Flower's Fleet API. A stock SuperNode ignores all of it."""

import io
from collections.abc import Iterable, Iterator
from enum import IntEnum
from importlib import metadata

RELEASE = metadata.version("fl-app")
PREFIX = "/v1/fleet/"

VERSION = "fl-deploy-version"
"""Request header: the agent's release of fl-app."""
INSTALLATION = "fl-deploy-installation"
"""Request header: which copy of a kit is calling."""
HOLDING = "fl-deploy-holding"
"""Header of a poll: the last request that the agent got, so that a lost one is sent again."""
WANTED = "fl-deploy-wanted"
"""Header of a poll's answer: the request whose reply the server still waits for."""
BATCH = "fl-deploy-batch"
"""Request header: the body is several calls, `packed`. So is the answer, which may stop early."""
ORDER = "fl-deploy-order"
"""The key of the signed order among a bundle's verifications."""

POLL_SECONDS = 10.0
"""How long the server holds a poll that has nothing to return: well inside any NAT's patience."""
BATCH_CALLS, BATCH_BYTES = 256, 1 << 19
"""A batch ends at so many calls, or with the one that takes it past so many bytes."""


def packed(parts: Iterable[bytes]) -> bytes:
    """Several bodies as one, each after its length."""
    return b"".join(piece for part in parts for piece in (len(part).to_bytes(4), part))


def unpacked(body: bytes) -> Iterator[bytes]:
    """The inverse of `packed`."""
    stream = io.BytesIO(body)
    while length := stream.read(4):
        yield stream.read(int.from_bytes(length))


class Cause(IntEnum):
    """Why the server turned a call away. The numbers lie outside Flower's own error codes."""

    NOT_SERVED = 9001
    TOO_LARGE = 9002
    MALFORMED = 9003
    UNSIGNED = 9004
    UNKNOWN_KEY = 9005
    REVOKED = 9006
    CLOCK = 9007
    LOCKED_OUT = 9008
    VERSION = 9009
    NOT_WANTED = 9010

    @property
    def status(self) -> int:
        """The HTTP status. A stock SuperNode stops at 401, drops its task at 403, retries 503."""
        return _STATUS.get(self, 401)


_STATUS = {
    Cause.NOT_SERVED: 404,
    Cause.TOO_LARGE: 413,
    Cause.MALFORMED: 400,
    Cause.LOCKED_OUT: 409,
    Cause.VERSION: 426,
    Cause.NOT_WANTED: 403,
}


class Denied(Exception):
    """A call that the server turns away, with a text for whoever made it."""

    def __init__(self, cause: Cause, text: str) -> None:
        super().__init__(text)
        self.cause = cause
