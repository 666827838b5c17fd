"""A device's calls to the Fleet API, with every failure turned into a line that names its cause."""

import base64
import ssl
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, TypeVar

import httpx
from google.protobuf.message import Message as Proto

from deploy import flower_internals as flower
from deploy import wire
from deploy.kit import Kit
from deploy.wire import Cause
from fl_app.errors import UserError
from strategies.reasons import printable

Answer = TypeVar("Answer", bound=Proto)

_TIMEOUT = httpx.Timeout(2 * wire.POLL_SECONDS)
# On a thin link, much of a piece is yet to leave when the wait for its answer starts.
_TRANSFER_TIMEOUT = httpx.Timeout(180.0, connect=_TIMEOUT.connect)
_SIGNATURE_SECONDS = 10.0
# OpenSSL's verification codes.
_NOT_YET_VALID, _EXPIRED, _WRONG_NAME = 9, 10, (62, 64)


class Unreachable(UserError):
    """The call did not get through. It may the next time."""


class Untrusted(UserError):
    """Whoever answered could not prove to be the kit's server."""


class TurnedAway(UserError):
    """The server refused the call."""

    def __init__(self, cause: int, text: str) -> None:
        super().__init__(text)
        self.cause = cause


class FleetConnection:
    """Signed calls over TLS, which trusts the kit's authority alone. Threads may share it."""

    def __init__(self, kit: Kit, installation: str) -> None:
        self.kit = kit
        tls = ssl.create_default_context(cadata=kit.authority.decode())
        self._client = httpx.Client(
            base_url=f"https://{kit.server}{wire.PREFIX}",
            verify=tls,
            limits=httpx.Limits(keepalive_expiry=3 * wire.POLL_SECONDS),
            trust_env=not kit.server.is_loopback,
            headers={
                "content-type": flower.PROTOBUF_MEDIA_TYPE,
                flower.FLEET_HTTP_PUBLIC_KEY_HEADER: base64.b64encode(self.public_key).decode(),
                wire.VERSION: wire.RELEASE,
                wire.INSTALLATION: installation,
            },
        )
        self._signed: tuple[float, dict[str, str]] = 0.0, {}

    @property
    def public_key(self) -> bytes:
        """The device's key, as Flower writes it."""
        return flower.public_key_to_bytes(self.kit.key.public_key())

    def insist(self, name: str, request: Proto, answer: type[Answer]) -> Answer:
        """Make a call until it gets through. Every call of a transfer is safe to repeat."""
        return answer.FromString(self._insist(name, request.SerializeToString(), {}))

    def batch(self, name: str, requests: Sequence[Proto], answer: type[Answer]) -> list[Answer]:
        """Insist on several calls in one round trip. Only the first few may be answered."""
        body = wire.packed(request.SerializeToString() for request in requests)
        content = self._insist(name, body, {wire.BATCH: "1"})
        return [answer.FromString(part) for part in wire.unpacked(content)]

    def post(
        self, name: str, request: Proto, headers: Mapping[str, str] | None = None
    ) -> httpx.Response:
        """Make one call, and return the whole answer."""
        return self._post(name, request.SerializeToString(), headers or {}, _TIMEOUT)

    def _insist(self, name: str, body: bytes, headers: Mapping[str, str]) -> bytes:
        pause = 0.1
        while True:
            try:
                return self._post(name, body, headers, _TRANSFER_TIMEOUT).content
            except Unreachable:
                time.sleep(pause)
                pause = min(2 * pause, 2.0)

    def _post(
        self, name: str, body: bytes, headers: Mapping[str, str], timeout: httpx.Timeout
    ) -> httpx.Response:
        try:
            response = self._client.post(
                name, content=body, headers={**self._signature(), **headers}, timeout=timeout
            )
        except httpx.TransportError as error:
            raise self._explain(error) from None
        if response.status_code == httpx.codes.OK:
            return response
        try:
            told: Any = response.json()
            cause, text = Cause(told["code"]), printable(told["detail"])
        except (ValueError, KeyError, TypeError):
            raise Unreachable(
                f"{self.kit.server} answered with HTTP status {response.status_code}"
            ) from None
        raise TurnedAway(cause, text)

    def close(self) -> None:
        """Hang up."""
        self._client.close()

    def _signature(self) -> dict[str, str]:
        now = time.time()
        if not 0 <= now - self._signed[0] < _SIGNATURE_SECONDS:
            stamp = datetime.fromtimestamp(now, UTC).isoformat()
            signature = base64.b64encode(flower.sign_message(self.kit.key, stamp.encode())).decode()
            headers = {
                flower.TIMESTAMP_HEADER: stamp,
                flower.FLEET_HTTP_SIGNATURE_HEADER: signature,
            }
            self._signed = now, headers
        return self._signed[1]

    def _explain(self, error: httpx.TransportError) -> UserError:
        server = self.kit.server
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLCertVerificationError):
            cause = cause.__cause__ or cause.__context__
        if not isinstance(cause, ssl.SSLCertVerificationError):
            return Unreachable(
                f"cannot reach {server} ({str(error) or type(error).__name__}); check that "
                "`fl-deploy server` runs there, and that its port is open"
            )
        clock = f"this device's clock, which says {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
        if cause.verify_code == _EXPIRED:
            return Untrusted(
                f"expired certificate: run `fl-deploy renew` on {server.host}, or correct {clock}"
            )
        if cause.verify_code == _NOT_YET_VALID:
            return Untrusted(f"wrong clock: the certificate is not yet valid by {clock}")
        if cause.verify_code in _WRONG_NAME:
            return Untrusted(
                f"wrong certificate name: the server's does not name {server.host}; run "
                f"`fl-deploy renew --alias {server.host}` there"
            )
        return Untrusted(
            f"foreign certificate authority: the certificate of {server} is not from this kit's "
            f"CA ({cause.verify_message}); the kit is for another deployment, or something "
            "intercepts the connection"
        )
