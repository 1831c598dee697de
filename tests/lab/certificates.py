"""A private CA, and certificates for 127.0.0.1."""

import ssl
from pathlib import Path

import trustme


class Authority:
    def __init__(self) -> None:
        self._ca = trustme.CA()
        self.pem = self._ca.cert_pem.bytes().decode()

    def server_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self._ca.issue_cert("127.0.0.1").configure_cert(context)
        return context

    def write(self, certificate: Path, key: Path, name: str = "127.0.0.1") -> None:
        issued = self._ca.issue_cert(name)
        issued.private_key_pem.write_to_path(key)
        issued.cert_chain_pems[0].write_to_path(certificate)
