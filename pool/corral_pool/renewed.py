"""Certificate files that are replaced while a process runs."""

import logging
import re
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

HOST_NAME = r"([A-Za-z0-9-]{1,63}\.)*[A-Za-z0-9-]{1,63}"  # one that a certificate can be checked for

_LARGEST_BUNDLE = 2**20
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


class Renewed(Generic[T]):
    """What `load` makes of some files. While they are unusable, the last good value serves."""

    def __init__(self, name: str, load: Callable[..., T], *paths: Path) -> None:
        """Raises OSError or ValueError, as `load` does, if they are unusable from the start."""
        self._name, self._load, self._paths = name, load, paths
        self._failing = False
        self._loaded = self._fingerprint()
        self._value = load(*paths)

    def current(self) -> T:
        try:
            # Taken first, so that a change during the load causes another.
            fingerprint = self._fingerprint()
            if fingerprint != self._loaded:
                self._value, self._loaded = self._load(*self._paths), fingerprint
                log.info("Read %s again", self._name)
            self._failing = False
        except (OSError, ValueError) as error:
            if not self._failing:
                log.error("Keeping the last good %s: %s", self._name, error)
            self._failing = True
        return self._value

    def _fingerprint(self) -> list[tuple[int, ...]]:
        """Of what the paths lead to, since Kubernetes renews a mounted Secret by swapping a symlink."""
        stats = [path.stat() for path in self._paths]
        return [(stat.st_ino, stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size) for stat in stats]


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
