"""Finding the caller behind a request's credentials."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from corral_gateway.errors import Refusal
from corral_pool.snapshot import Key, hash_key


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    admin: bool = False
    has_key: bool = True


# No Secret can have these names.
ANONYMOUS = Caller("(anonymous)", has_key=False)
LOCAL = Caller("(local)", admin=True, has_key=False)
TOKEN_NAME = "(token)"


class Keyring:
    def __init__(self, keys: Iterable[Key], *, required: bool, keyless: Caller | None) -> None:
        """`required`: keys are in use, so a wrong one is refused. `keyless`: who calls without one."""
        self._callers = {key.sha256: Caller(key.name, key.admin) for key in keys}
        self.required = required
        self._keyless = keyless

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller | None:
        """The caller, or None when a key is needed and there is none. A wrong key raises."""
        if not self.required:
            return self._keyless  # OpenAI's SDKs insist on sending some key
        offered = (_from_authorization(headers.get(b"authorization", b"")), headers.get(b"x-api-key"))
        for key in offered:
            if key and (caller := self._callers.get(hash_key(key))):
                return caller
        if any(offered):
            raise Refusal(401, "invalid API key")
        return self._keyless

    def names(self) -> set[str]:
        return {caller.name for caller in (*self._callers.values(), ANONYMOUS, LOCAL)}


def key_needed() -> Refusal:
    return Refusal(401, "an API key is required: send it as 'Authorization: Bearer KEY'")


def _from_authorization(header: bytes) -> bytes:
    scheme, _, value = header.partition(b" ")
    scheme = scheme.lower()
    if scheme == b"bearer":
        return value.strip()
    if scheme != b"basic":
        return header
    try:
        return base64.b64decode(value).partition(b":")[2]
    except ValueError:
        return header
