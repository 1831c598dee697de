"""Requests that crashed every runner they met. SDKs retry by themselves, and would crash the rest."""

import hashlib

SECONDS = 60
_MOST = 1024


class Quarantine:
    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}

    def add(self, model: str, prompt: bytes, now: float) -> None:
        self._until[_mark(model, prompt)] = now + SECONDS
        if len(self._until) > _MOST:
            del self._until[next(iter(self._until))]

    def holds(self, model: str, prompt: bytes, now: float) -> bool:
        while self._until and next(iter(self._until.values())) <= now:
            del self._until[next(iter(self._until))]
        return bool(self._until) and _mark(model, prompt) in self._until


def _mark(model: str, prompt: bytes) -> bytes:
    return hashlib.sha256(prompt).digest() + model.encode()
