"""The private certificate authority, and the server certificate that it signs."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self, cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

AUTHORITY_DAYS = 30 * 365
SERVER_DAYS = 2 * 365
# A device whose clock is a little behind must not see a new certificate as not yet valid.
_BACKDATE = timedelta(days=1)


@dataclass(frozen=True)
class Authority:
    """A certificate authority that signs server certificates and nothing else."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls) -> Self:
        """A new authority, with a name that no other deployment's has."""
        key = ec.generate_private_key(ec.SECP256R1())
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        name = _name(f"fl-deploy authority {identifier.digest.hex()[:12]}")
        certificate = (
            _draft(name, name, key, AUTHORITY_DAYS)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_usage(authority=True), critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(key, certificate)

    @classmethod
    def load(cls, key: bytes, certificate: bytes) -> Self:
        """An authority from its two PEM files."""
        private = cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(key, None))
        return cls(private, x509.load_pem_x509_certificate(certificate))

    def issue(self, hosts: Sequence[str], days: float = SERVER_DAYS) -> bytes:
        """A new server key and its certificate, as one PEM text so that they change together."""
        key = ec.generate_private_key(ec.SECP256R1())
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        certificate = (
            _draft(_name("fl-deploy server"), self.certificate.subject, key, days)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_usage(authority=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.SubjectAlternativeName(map(_subject, hosts)), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, hashes.SHA256())
        )
        return private_pem(key) + certificate.public_bytes(serialization.Encoding.PEM)


def private_pem(key: serialization.SSHPrivateKeyTypes) -> bytes:
    """A private key as unencrypted PKCS #8."""
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def expiry(pem: bytes) -> datetime:
    """When the certificate in a PEM text runs out."""
    return x509.load_pem_x509_certificate(pem).not_valid_after_utc


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePrivateKey, days: float
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - _BACKDATE,
        not_valid_after=now + timedelta(days=days),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _usage(*, authority: bool) -> x509.KeyUsage:
    unused = ["content_commitment", "key_encipherment", "data_encipherment", "key_agreement"]
    flags = dict.fromkeys([*unused, "encipher_only", "decipher_only"], False)
    return x509.KeyUsage(not authority, key_cert_sign=authority, crl_sign=authority, **flags)
