"""Authenticated encryption between the operator and its gateways, and among the gateways.

A sealed message is one format byte, a nonce, then AES-256-GCM of the deflated content. Its purpose
is authenticated too, so a message of one kind cannot be replayed as another.
"""

import base64
import hashlib
import secrets
import zlib

from corral_pool.report import Report
from corral_pool.snapshot import Snapshot

CHALLENGE_HEADER = "X-Corral-Challenge"

_FORMAT = b"\x01"
_NONCE_BYTES = 12
_SHORTEST_KEY = 32


class SealError(Exception):
    """The key is unusable, or the message was not sealed with it."""


def new_seal_key() -> bytes:
    """Makes a seal key. It is text, so that it survives `kubectl get` and a shell."""
    return secrets.token_urlsafe(32).encode()


class Seal:
    """Encrypts and decrypts snapshots, reports, challenges and calls to the ledger with one pool's key."""

    def __init__(self, key: bytes) -> None:
        # A gateway with no operator never seals, and saves the megabytes of this library.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        key = key.strip()
        if len(key) < _SHORTEST_KEY:
            raise SealError(f"a seal key has at least {_SHORTEST_KEY} characters, this one has {len(key)}")
        self._cipher = AESGCM(hashlib.sha256(key).digest())

    def seal_snapshot(self, snapshot: Snapshot) -> bytes:
        return self._seal(snapshot.model_dump_json(exclude_defaults=True).encode(), b"snapshot")

    def open_snapshot(self, sealed: bytes) -> Snapshot:
        return Snapshot.model_validate_json(self._open(sealed, b"snapshot"))

    def new_challenge(self) -> str:
        """Makes the proof that a caller has the key. The reply opens only with this challenge."""
        return base64.urlsafe_b64encode(self._seal(b"", b"challenge")).decode()

    def check_challenge(self, challenge: str) -> None:
        try:
            sealed = base64.urlsafe_b64decode(challenge)
        except ValueError:
            raise SealError("the challenge is not base64") from None
        self._open(sealed, b"challenge")

    def seal_report(self, report: Report, challenge: str) -> bytes:
        return self._seal(report.model_dump_json().encode(), b"report " + challenge.encode())

    def open_report(self, sealed: bytes, challenge: str) -> Report:
        return Report.model_validate_json(self._open(sealed, b"report " + challenge.encode()))

    def seal_ledger_call(self, content: bytes, challenge: str) -> bytes:
        return self._seal(content, b"ledger call " + challenge.encode())

    def open_ledger_call(self, sealed: bytes, challenge: str) -> bytes:
        return self._open(sealed, b"ledger call " + challenge.encode())

    def seal_ledger_reply(self, content: bytes, challenge: str) -> bytes:
        return self._seal(content, b"ledger reply " + challenge.encode())

    def open_ledger_reply(self, sealed: bytes, challenge: str) -> bytes:
        return self._open(sealed, b"ledger reply " + challenge.encode())

    def _seal(self, content: bytes, purpose: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return _FORMAT + nonce + self._cipher.encrypt(nonce, zlib.compress(content), _FORMAT + purpose)

    def _open(self, sealed: bytes, purpose: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag

        version, nonce, box = sealed[:1], sealed[1 : 1 + _NONCE_BYTES], sealed[1 + _NONCE_BYTES :]
        try:
            return zlib.decompress(self._cipher.decrypt(nonce, box, version + purpose))
        except (InvalidTag, ValueError):
            raise SealError("not sealed with this pool's key") from None
