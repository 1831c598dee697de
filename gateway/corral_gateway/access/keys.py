"""Finding the caller behind a request's credentials."""

import base64
import contextlib
import fnmatch
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from corral_gateway.errors import Refusal
from corral_pool.names import model_key
from corral_pool.snapshot import Key, Limits, hash_key

if TYPE_CHECKING:
    from corral_gateway.access.workloads import WorkloadTokens


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    admin: bool = False
    has_key: bool = True
    models: re.Pattern[str] | None = None
    priority: int = 0
    limits: Limits | None = None

    def may_use(self, normal_name: str) -> bool:
        return self.models is None or bool(len(normal_name) < 1024 and self.models.match(normal_name))


# No Secret can have these names.
ANONYMOUS = Caller("(anonymous)", has_key=False)
LOCAL = Caller("(local)", admin=True, has_key=False)
NOBODY = Caller("", has_key=False)
TOKEN_NAME = "(token)"


class Keyring:
    def __init__(
        self,
        keys: Iterable[Key],
        *,
        required: bool,
        keyless: Caller | None,
        tokens: "WorkloadTokens | None" = None,
    ) -> None:
        """`required`: keys are in use, so a wrong one is refused. `keyless`: who calls without one."""
        self._callers = {
            key.sha256: Caller(
                key.name, key.admin, models=_allowed(key.models), priority=key.priority, limits=key.limits
            )
            for key in keys
        }
        self.required = required
        self._keyless = keyless
        self._tokens = tokens

    @property
    def callers(self) -> list[Caller]:
        """Those that are known before they call."""
        return [*self._callers.values(), *filter(None, [self._keyless])]

    def identify(self, headers: Mapping[bytes, bytes], path_key: bytes | None = None) -> Caller | None:
        """The caller, or None when a key is needed and there is none. A wrong key raises."""
        if not self.required:
            return self._keyless  # OpenAI's SDKs insist on sending some key
        offered = (
            path_key,
            headers.get(b"x-api-key"),
            _from_authorization(headers.get(b"authorization", b"")),
        )
        for key in filter(None, offered):
            if caller := self._callers.get(hash_key(key)):
                return caller
            if self._tokens and (caller := self._tokens.identify(key, time.time())):
                return caller
        if any(offered):
            raise Refusal(401, "invalid API key")
        return self._keyless

    def holds_key(self, header: bytes) -> bool:
        """Whether one of our keys, or a token for any Corral, is in a header's value, under any scheme."""
        parts = {header, header.partition(b" ")[2].strip(), *re.split(rb'[\s,;"]+', header)}
        parts.update(_basic_pair(header))
        return any(hash_key(part) in self._callers or _is_corral_token(part) for part in parts)


def key_needed() -> Refusal:
    return Refusal(401, "an API key is required: send it as 'Authorization: Bearer KEY'")


def _is_corral_token(text: bytes) -> bool:
    """By its audience alone: one that we refuse may still open another pool."""
    if text.count(b".") == 2:
        with contextlib.suppress(ValueError):
            return b'"corral.dev/' in base64.urlsafe_b64decode(text.split(b".")[1] + b"==")
    return False


def _allowed(globs: Sequence[str] | None) -> re.Pattern[str] | None:
    if globs is None:
        return None
    # As in a name, no tag means `latest`.
    forms = [form for glob in map(model_key, globs) for form in (glob, f"{glob}:latest")]
    return re.compile("|".join(map(fnmatch.translate, forms)) or "(?!)")


def _from_authorization(header: bytes) -> bytes:
    if header[:7].lower() == b"bearer ":
        return header[7:].strip()
    pair = _basic_pair(header)
    return pair[1] if pair else header


def _basic_pair(header: bytes) -> tuple[bytes, ...]:
    """The user and the password, or nothing."""
    if header[:6].lower() == b"basic ":
        with contextlib.suppress(ValueError):
            return base64.b64decode(header[6:]).partition(b":")[::2]
    return ()
