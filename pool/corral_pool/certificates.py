"""Reads the PEM certificates of a file."""

import re
import ssl
from pathlib import Path

HOST_NAME = r"([A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{1,63}"  # one that a certificate can be checked for

_LARGEST_BUNDLE = 2**20
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def read_certificates(path: Path) -> str:
    """The PEM certificates alone, without comments or a private key that shares their file."""
    with path.open("rb") as file:
        content = file.read(_LARGEST_BUNDLE + 1)
    if len(content) > _LARGEST_BUNDLE:
        raise ValueError(f"{path} is over 1 MiB")
    blocks = _CERTIFICATE.findall(content)
    damaged = ValueError(f"{path} holds a certificate that is damaged or cut short")
    if len(blocks) != content.count(b"BEGIN CERTIFICATE"):
        raise damaged
    if not blocks:
        raise ValueError(f"{path} holds no PEM certificate")
    pem = "".join(f"{line.strip().decode()}\n" for line in b"\n".join(blocks).splitlines() if line.strip())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except ssl.SSLError:
        raise damaged from None
    return pem
