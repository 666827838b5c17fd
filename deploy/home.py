"""The operator's folder: keys, the list of devices, and runs."""

import hashlib
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Self, cast

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from deploy import certificates
from deploy.address import Address
from deploy.certificates import Authority
from deploy.kit import DEVICE_NAME, Kit
from deploy.storage import Stored, write_private
from fl_app.errors import UserError


class Settings(Stored):
    """What `init` was told."""

    server: str
    """The address that goes into kits."""
    hosts: tuple[str, ...]
    """Every name in the server's certificate."""


class Enrolment(Stored):
    """The server's record of one device. It holds no secret."""

    name: str
    public_key: str
    partition: int | None = None
    revoked: bool = False

    @property
    def node_id(self) -> int:
        """Flower's number for the device. It follows from the key, so a restart keeps it."""
        return int.from_bytes(hashlib.sha256(self.public_key.encode()).digest()[:7]) | 1 << 56


class Home:
    """One deployment's folder. The server never reads `operator/`, where the signing keys lie."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.authority_certificate = self.path / "ca.crt"
        self.server_pem = self.path / "server.pem"
        self.devices = self.path / "devices"
        self.jobs = self.path / "jobs"
        self.spool = self.path / "spool"
        self.server_lock = self.path / "server.lock"
        self.presence = self.path / "presence.json"
        self._settings = self.path / "deployment.json"
        self.operator = self.path / "operator"
        self._authority_key = self.operator / "ca.key"
        self._signing_key = self.operator / "signing.key"

    @classmethod
    def create(cls, path: Path, server: Address, aliases: Sequence[str] = ()) -> Self:
        """Make the keys of a new deployment, in a folder that is empty or does not exist."""
        home, hosts = cls(path), _hosts(server, [*aliases, "localhost", "127.0.0.1"])
        if home.path.exists() and any(home.path.iterdir()):
            raise UserError(
                f"{path} is not empty, and new keys would lock its devices out; choose another "
                "--home, or use `fl-deploy renew` for a new certificate"
            )
        home.path.mkdir(parents=True, exist_ok=True)
        home.path.chmod(0o700)
        authority = Authority.create()
        write_private(home.path / ".gitignore", b"*\n")
        write_private(home._authority_key, certificates.private_pem(authority.key))
        write_private(
            home.authority_certificate,
            authority.certificate.public_bytes(serialization.Encoding.PEM),
        )
        signing = ed25519.Ed25519PrivateKey.generate()
        write_private(home._signing_key, certificates.private_pem(signing))
        home._certify(authority, server, hosts)
        return home

    @classmethod
    def open(cls, path: Path) -> Self:
        """A folder that `create` made."""
        home = cls(path)
        if not home._settings.exists():
            raise UserError(f"{path} holds no deployment; run `fl-deploy init`, or give --home")
        return home

    @property
    def server(self) -> Address:
        """Where devices reach the server."""
        return Address.parse(Settings.read(self._settings).server)

    def signing_key(self) -> ed25519.Ed25519PrivateKey:
        """The key that devices accept runs from."""
        key = serialization.load_pem_private_key(self._signing_key.read_bytes(), None)
        return cast(ed25519.Ed25519PrivateKey, key)

    def renew(self, server: Address | None = None, aliases: Sequence[str] = ()) -> None:
        """Issue a new server certificate, for the old names and any new ones. Kits stay valid."""
        authority = Authority.load(
            self._authority_key.read_bytes(), self.authority_certificate.read_bytes()
        )
        server = server or self.server
        hosts = _hosts(server, [*aliases, *Settings.read(self._settings).hosts])
        self._certify(authority, server, hosts)

    def certificate_expiry(self) -> datetime:
        """When the server's certificate runs out."""
        return certificates.expiry(self.server_pem.read_bytes())

    def enrolments(self) -> list[Enrolment]:
        """Every device that was ever enrolled, revoked ones included."""
        return [Enrolment.read(path) for path in sorted(self.devices.glob("*.json"))]

    def active(self) -> list[Enrolment]:
        """The devices that may connect."""
        return [device for device in self.enrolments() if not device.revoked]

    def enroll(self, name: str, kit: Path, partition: int | None = None) -> None:
        """Register a new device and write its kit. Its private key is kept nowhere else."""
        if not DEVICE_NAME.fullmatch(name):
            raise UserError(
                f"{name!r} cannot name a device: use up to 63 letters, digits, '.', '_' and '-'"
            )
        for other in self.active():
            if other.name.lower() == name.lower():
                raise UserError(f"{other.name} is already enrolled; revoke it to give it a new key")
            if partition is not None and other.partition == partition:
                raise UserError(f"partition {partition} already belongs to {other.name}")
        if kit.exists():
            raise UserError(f"{kit} already exists; move it, or give another --out")
        key = ec.generate_private_key(ec.SECP384R1())
        authority = self.authority_certificate.read_bytes()
        operator = self.signing_key().public_key()
        Kit(name, self.server, authority, key, operator, partition).write(kit)
        public = key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )
        self._record(Enrolment(name=name, public_key=public.decode(), partition=partition))

    def revoke(self, name: str) -> None:
        """Refuse a device's key from now on."""
        active = {device.name: device for device in self.active()}
        if name not in active:
            raise UserError(f"{name!r} is not enrolled; `fl-deploy status` lists the devices")
        self._record(active[name].model_copy(update={"revoked": True}))

    def _record(self, device: Enrolment) -> None:
        # A name can be enrolled again, and its old key must stay known as revoked.
        device.write(self.devices / f"{device.name}.{device.node_id:x}.json")

    def _certify(self, authority: Authority, server: Address, hosts: tuple[str, ...]) -> None:
        write_private(self.server_pem, authority.issue(hosts))
        Settings(server=str(server), hosts=hosts).write(self._settings)


def _hosts(server: Address, aliases: Sequence[str]) -> tuple[str, ...]:
    if server.host in ("0.0.0.0", "::"):
        raise UserError(
            f"no device can call {server.host}; give the name or address by which devices reach "
            "the server, which then listens on every interface"
        )
    return tuple(dict.fromkeys([server.host, *(Address.parse(alias).host for alias in aliases)]))
