"""The one file that a device needs, and the folder where the device keeps its own records."""

import io
import re
import secrets
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from deploy.address import Address
from deploy.storage import Stored, write_private
from fl_app.errors import UserError

DEVICE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_MAX_MEMBER = 1 << 16


class _Label(Stored):
    name: str
    server: str
    partition: int | None = None


@dataclass(frozen=True)
class Kit:
    """A device's key, with the server's address and the two public keys that the device trusts.

    On disk it is a zip file, whose `ca.crt` and `node.key` also suit a stock `flower-supernode`.
    """

    name: str
    server: Address
    authority: bytes
    """The certificate authority's certificate, in PEM."""
    key: ec.EllipticCurvePrivateKey
    operator: ed25519.Ed25519PublicKey
    """The key that signs runs."""
    partition: int | None = None
    """The simulated client that the device plays, in a rehearsal."""

    def write(self, path: Path) -> None:
        """Save the kit, readable by its owner alone."""
        pem = serialization.Encoding.PEM
        label = _Label(name=self.name, server=str(self.server), partition=self.partition)
        members = {
            "kit.json": label.model_dump_json().encode(),
            "ca.crt": self.authority,
            "node.key": self.key.private_bytes(
                pem, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
            ),
            "operator.pub": self.operator.public_bytes(
                pem, serialization.PublicFormat.SubjectPublicKeyInfo
            ),
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                archive.writestr(name, content)
        write_private(path, buffer.getvalue())

    @classmethod
    def read(cls, path: Path) -> Self:
        """Open a kit."""
        try:
            with zipfile.ZipFile(path) as archive:

                def member(name: str) -> bytes:
                    return archive.open(name).read(_MAX_MEMBER)

                label = _Label.parse(member("kit.json"), path)
                # It goes into a unit file, which the device's owner installs as root.
                if not DEVICE_NAME.fullmatch(label.name):
                    raise ValueError(label.name)
                key = serialization.load_ssh_private_key(member("node.key"), None)
                operator = serialization.load_pem_public_key(member("operator.pub"))
                return cls(
                    label.name,
                    Address.parse(label.server),
                    member("ca.crt"),
                    cast(ec.EllipticCurvePrivateKey, key),
                    cast(ed25519.Ed25519PublicKey, operator),
                    label.partition,
                )
        except (zipfile.BadZipFile, KeyError, ValueError):
            raise UserError(
                f"{path} is not a device kit, or is damaged; copy the file from `fl-deploy enroll`"
            ) from None


class DeviceState:
    """The folder that holds a device's policy, privacy ledger and training state."""

    def __init__(self, path: Path) -> None:
        self.path = path = path.absolute()
        self.lock = path / "agent.lock"
        self.policy, self.ledger = path / "policy.json", path / "ledger.json"
        self.runs = path / "runs"
        """Unpacked bundles and training state, by run."""
        self.offered = path / "offered"
        """Signed bundles that wait for the owner's approval."""

    @classmethod
    def of(cls, kit: Path, chosen: Path | None = None) -> Self:
        """The chosen folder, or else `NAME.state` beside `NAME.kit`."""
        return cls(chosen or kit.with_suffix(".state"))

    def installation(self) -> str:
        """A lasting name for this copy of the kit, which tells a restart from a second copy."""
        path = self.path / "installation"
        if not path.exists():
            write_private(path, secrets.token_hex(16).encode())
        return path.read_text()
