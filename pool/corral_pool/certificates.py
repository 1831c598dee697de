"""Reads the PEM certificates of a file or a Secret."""

import re
import ssl
from pathlib import Path

HOST_NAME = r"([A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{1,63}"  # one that a certificate can be checked for

_LARGEST_BUNDLE = 2**20
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def read_certificates(path: Path) -> str:
    """A file's PEM certificates. Raises OSError or ValueError."""
    with path.open("rb") as file:
        content = file.read(_LARGEST_BUNDLE + 1)
    if len(content) > _LARGEST_BUNDLE:
        raise ValueError(f"{path} is over 1 MiB")
    try:
        return certificates_in(content)
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None


def certificates_in(content: bytes) -> str:
    """The PEM certificates alone: `ssl` refuses non-ASCII comments, and a private key must not travel.

    The text of its ValueError finishes a sentence that starts with the content's name.
    """
    blocks = _CERTIFICATE.findall(content)
    damaged = ValueError("holds a certificate that is damaged or cut short")
    if len(blocks) != content.count(b"BEGIN CERTIFICATE"):
        raise damaged
    if not blocks:
        raise ValueError("holds no PEM certificate, from -----BEGIN CERTIFICATE----- to its END line")
    pem = "".join(f"{line.strip().decode()}\n" for line in b"\n".join(blocks).splitlines() if line.strip())
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except ssl.SSLError:
        raise damaged from None
    return pem
