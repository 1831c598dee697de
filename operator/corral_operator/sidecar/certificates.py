"""The webhook's certificate, and the order in which a new one takes over. No I/O."""

import ipaddress
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

_LIFETIME = timedelta(days=365)
_RENEW_BEFORE = timedelta(days=120)
_CLOCK_SKEW = timedelta(hours=1)
_PROPAGATION_SECONDS = 3.0  # for every API server to notice a new caBundle
_OVERLAP_SECONDS = 300.0  # for every replica to move to the new certificate
_PEM = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----\n?")


@dataclass(frozen=True)
class Certificate:
    """A serving certificate with its key and CA, in PEM. Each has its own CA, whose key is not kept."""

    ca: bytes
    leaf: bytes
    key: bytes = field(repr=False)

    def files(self) -> dict[str, bytes]:
        return {"ca.crt": self.ca, "tls.crt": self.leaf, "tls.key": self.key}


def issue(hosts: Collection[str], now: datetime) -> Certificate:
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    ca_name = f"Corral webhook CA {x509.random_serial_number():040x}"

    def sign(subject: str, owner: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={ca_name}"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={subject}"),
            public_key=owner.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - _CLOCK_SKEW,
            not_valid_after=now + _LIFETIME,
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    names = x509.SubjectAlternativeName([_general_name(host) for host in sorted(hosts)])
    return Certificate(
        ca=sign(ca_name, ca_key, x509.BasicConstraints(ca=True, path_length=0)),
        leaf=sign("Corral webhook", key, names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])),
        key=key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    )


def valid_certificate(
    files: Mapping[str, bytes], hosts: Collection[str], now: datetime
) -> Certificate | None:
    """The certificate in `files`, or None if it is missing, damaged, for other hosts or due for renewal."""
    try:
        ca, leaf = (x509.load_pem_x509_certificate(files[name]) for name in ("ca.crt", "tls.crt"))
        leaf.verify_directly_issued_by(ca)
        key = serialization.load_pem_private_key(files["tls.key"], None)
        names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (KeyError, ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm, x509.ExtensionNotFound):
        return None
    good = (
        key.public_key() == leaf.public_key()
        and all(_general_name(host) in names for host in hosts)
        and leaf.not_valid_before_utc <= now < leaf.not_valid_after_utc - _RENEW_BEFORE
    )
    pem = serialization.Encoding.PEM
    return Certificate(ca.public_bytes(pem), leaf.public_bytes(pem), files["tls.key"]) if good else None


class Rotation:
    """One replica's rotation to the stored certificate: trust both CAs, serve it, drop the old CA."""

    def __init__(self) -> None:
        self.served: Certificate | None = None
        self._trusted: Certificate | None = None
        self._trusted_since = 0.0

    def bundle(self, stored: Certificate, present: bytes, now: float) -> bytes:
        """What a caBundle should be. The order is fixed, so that replicas agree."""
        cas = {stored.ca, (self.served or stored).ca}
        if stored != self._trusted or now - self._trusted_since < _OVERLAP_SECONDS:
            cas |= {ca.rstrip() + b"\n" for ca in _PEM.findall(present)}
        return b"".join(sorted(cas))

    def trusted(self, stored: Certificate, now: float) -> bool:
        """Records that every caBundle holds its CA, and returns whether it is time to serve it."""
        if stored != self._trusted:
            self._trusted, self._trusted_since = stored, now
        return stored != self.served and now - self._trusted_since >= _PROPAGATION_SECONDS


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
