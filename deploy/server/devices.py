"""Who may call, and who is there now."""

import asyncio
import base64
import contextlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache

from deploy import flower_internals as flower
from deploy import wire
from deploy.home import Enrolment, Home
from deploy.presence import Presence, Sighting
from deploy.wire import Cause, Denied
from strategies.reasons import printable

_SILENCE = 4 * wire.POLL_SECONDS
_STOCK_SILENCE = flower.HEARTBEAT_PATIENCE * flower.HEARTBEAT_DEFAULT_INTERVAL
# Time for a device whose connection was merely reset to call again.
_AFTER_HANG_UP = 4.0


@dataclass
class Device:
    """An enrolled device, and its connection."""

    enrolment: Enrolment
    node_id: int
    installation: str | None = None
    """Which copy of the kit last called. A stock SuperNode gives none."""
    last_seen: float | None = None
    online_until: float = 0.0
    starts: int = 0
    polls: int = 0
    problem: str = ""
    news: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a waiting poll has something to tell."""

    @property
    def online(self) -> bool:
        """Whether it was heard from lately, and may still take part."""
        return time.monotonic() < self.online_until and not self.enrolment.revoked

    @property
    def stock(self) -> bool:
        """Whether a stock SuperNode holds the key."""
        return self.installation is None

    def heard(self, installation: str | None) -> None:
        """Note a poll or a heartbeat."""
        self.installation, self.last_seen = installation, time.time()
        if not self.online:
            self.problem = ""
        self.online_until = time.monotonic() + (_STOCK_SILENCE if self.stock else _SILENCE)

    def hung_up(self) -> None:
        """Note a closed connection, which tells of a killed device long before its silence."""
        self.online_until = min(self.online_until, time.monotonic() + _AFTER_HANG_UP)


class Devices:
    """The enrolled devices. It follows the operator's folder while the server runs."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self.by_id: dict[int, Device] = {}
        self._by_key: dict[bytes, Device] = {}
        self._listing: set[tuple[str, int]] = set()
        self._earlier = Presence.read_or_default(home.presence).devices
        self.refresh()

    def refresh(self) -> None:
        """Take in new enrolments and revocations."""
        listing: set[tuple[str, int]] = set()
        with contextlib.suppress(FileNotFoundError), os.scandir(self.home.devices) as entries:
            listing = {(entry.name, entry.inode()) for entry in entries}
        if listing == self._listing:
            return
        known, self.by_id, self._by_key = self.by_id, {}, {}
        for enrolment in self.home.enrolments():
            node_id = enrolment.node_id
            seen = self._earlier.get(node_id, Sighting()).last_seen
            device = known.get(node_id) or Device(enrolment, node_id, last_seen=seen)
            device.enrolment = enrolment
            self.by_id[node_id] = self._by_key[enrolment.public_key.encode()] = device
            if enrolment.revoked:
                device.news.set()
        self._listing = listing

    def admit(self, headers: Mapping[str, str]) -> Device:
        """The device that signed a call, by Flower's scheme, before any of its body is read."""
        try:
            key = base64.b64decode(headers[flower.FLEET_HTTP_PUBLIC_KEY_HEADER])
            signature = base64.b64decode(headers[flower.FLEET_HTTP_SIGNATURE_HEADER])
            stamp = headers[flower.TIMESTAMP_HEADER]
            age = time.time() - datetime.fromisoformat(stamp).timestamp()
        except (KeyError, ValueError, OverflowError):
            raise Denied(Cause.UNSIGNED, "the call is not signed with a device's key") from None
        if key not in self._by_key:
            self.refresh()
        if (device := self._by_key.get(key)) is None:
            raise Denied(
                Cause.UNKNOWN_KEY,
                "unknown key: this server has not enrolled it; ask its operator for a kit",
            )
        if not _signed(key, stamp, signature):
            raise Denied(Cause.UNSIGNED, "the call's signature does not match its key")
        try:
            _check(device, headers, age)
        except Denied as denial:
            if denial.cause is not Cause.REVOKED:
                device.problem = str(denial)
            raise
        return device

    def presence(self) -> Presence:
        """What `fl-deploy status` shows."""
        return Presence(
            devices={
                node_id: Sighting(
                    online=device.online,
                    last_seen=device.last_seen,
                    stock=device.online and device.stock,
                    problem=device.problem,
                )
                for node_id, device in self.by_id.items()
            }
        )


def _check(device: Device, headers: Mapping[str, str], age: float) -> None:
    name, slack = device.enrolment.name, flower.SYSTEM_TIME_TOLERANCE
    if device.enrolment.revoked:
        raise Denied(Cause.REVOKED, f"revoked key: the operator has revoked {name}")
    if not -slack < age < flower.TIMESTAMP_TOLERANCE + slack:
        side = "behind" if age > 0 else "ahead of"
        raise Denied(
            Cause.CLOCK,
            f"wrong clock: the device's is {abs(age):.0f} s {side} the server's; set both by NTP",
        )
    release = headers.get(wire.VERSION, wire.RELEASE)
    if release.split(".")[:2] != wire.RELEASE.split(".")[:2]:
        raise Denied(
            Cause.VERSION,
            f"version mismatch: the device has fl-app {printable(release)} and the server "
            f"{wire.RELEASE}; install the same release on both",
        )
    if device.online and headers.get(wire.INSTALLATION) != device.installation:
        raise Denied(
            Cause.LOCKED_OUT,
            f"locked out: another copy of {name}'s kit is connected; stop it and wait up to a "
            "minute, or enroll each device by itself",
        )


# The signature covers the time alone, so an agent reuses one for the many calls of a transfer.
@lru_cache(maxsize=4096)
def _signed(key: bytes, stamp: str, signature: bytes) -> bool:
    return flower.verify_signature(flower.bytes_to_public_key(key), stamp.encode(), signature)
