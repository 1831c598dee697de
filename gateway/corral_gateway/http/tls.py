"""TLS on the client port, and towards another gateway."""

import functools
import ssl
from pathlib import Path
from typing import Any, NoReturn

from corral_gateway.config.settings import CannotStart, Settings
from corral_pool.certificates import read_certificates
from corral_pool.reloading import Reloader


class _ReloadingContext(ssl.SSLContext):
    """A context that hands each new connection to the latest certificate: a listener keeps one for good."""

    pair: Reloader[ssl.SSLContext]

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return self.pair.current().wrap_bio(*args, **options)


def server_context(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    context = _ReloadingContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.pair = Reloader("--tls-cert and --tls-key", _load_pair, settings.tls_cert, settings.tls_key)
    except (OSError, ValueError) as error:
        raise CannotStart(f"Cannot use --tls-cert and --tls-key: {error}") from None
    return context


def _load_pair(certificate: Path, key: Path) -> ssl.SSLContext:
    def no_passphrase() -> NoReturn:  # OpenSSL would wait for one at the terminal
        raise ValueError(f"{key} is encrypted: store it without a passphrase")

    # OpenSSL's own errors name neither file.
    read_certificates(certificate)
    key.open("rb").close()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, no_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ValueError(f"{key} is not the key of {certificate}") from None
        if error.reason and error.reason.endswith(("TOO_SMALL", "TOO_WEAK")):
            raise ValueError(f"{certificate} is too weak ({error.reason})") from None
        raise ValueError(f"{key} holds no whole PEM private key") from None
    return context


class Trust:
    """How the gateway at --forward-to, --sessions-url or --usage-url is verified."""

    def __init__(self, ca: Path | None = None, name: str | None = None) -> None:
        self.name = name  # None: the URL's host
        try:
            self._ca = Reloader("--forward-ca", _load_ca, ca) if ca else None
        except (OSError, ValueError) as error:
            raise CannotStart(f"Cannot use --forward-ca: {error}") from None

    def context(self) -> ssl.SSLContext:
        return self._ca.current() if self._ca else _system_roots()


_system_roots = functools.cache(ssl.create_default_context)


def _load_ca(path: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=read_certificates(path))
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # a Secret's ca.crt may be an intermediate
    return context
