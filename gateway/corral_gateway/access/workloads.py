"""Identifying callers by their Kubernetes ServiceAccount tokens."""

import json
import logging
import math
import re

import jwt

from corral_gateway.access.keys import Caller
from corral_gateway.errors import GatewayError
from corral_pool.snapshot import Workloads

log = logging.getLogger(__name__)

TOKEN_BYTES = 8192
CACHED_TOKENS = 4096
# All that an API server signs with. With HS256 the public key would be the secret.
_ALGORITHMS = ("RS256", "ES256", "ES384", "ES512")
_CLOCK_SKEW = 60  # a new token may come from a clock that is ahead; expiry gets no such leeway
_SUBJECT = re.compile(r"system:serviceaccount:([a-z0-9-]+):([a-z0-9.-]+)")


class WorkloadTokens:
    """Verifies tokens, and caches the good ones until they expire.

    Junk pushes none of them out, and costs one signature check at most.
    """

    def __init__(self, workloads: Workloads) -> None:
        self.workloads = workloads
        self._keys = _public_keys(workloads.jwks)
        self._verified: dict[bytes, tuple[Caller, float]] = {}
        self._first_expiry = math.inf

    def identify(self, token: bytes, now: float) -> Caller | None:
        """The token's caller, or None unless the cluster signed it. If it did, a 401 says what is wrong."""
        if now >= self._first_expiry:
            self._drop_expired(now)
        if (known := self._verified.get(token)) is None:
            if (known := self._verify(token)) is None:
                return None
            if now < known[1]:
                if len(self._verified) >= CACHED_TOKENS:
                    del self._verified[next(iter(self._verified))]
                self._verified[token] = known
                self._first_expiry = min(self._first_expiry, known[1])
        caller, expiry = known
        if now >= expiry:
            raise _unauthorized("has expired")
        return caller

    def _drop_expired(self, now: float) -> None:
        self._verified = {token: known for token, known in self._verified.items() if now < known[1]}
        self._first_expiry = min((expiry for _, expiry in self._verified.values()), default=math.inf)

    def _verify(self, token: bytes) -> tuple[Caller, float] | None:
        if len(token) > TOKEN_BYTES or token.count(b".") != 2:
            return None
        try:
            if (key := self._keys.get(jwt.get_unverified_header(token).get("kid"))) is None:
                return None
            claims = jwt.decode(
                token,
                key,
                algorithms=[key.algorithm_name],
                audience=self.workloads.audience,
                issuer=self.workloads.issuer,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp", "sub"], "verify_exp": False},
            )
            expiry = float(claims["exp"])
        except jwt.InvalidAudienceError:
            raise _unauthorized(f"is not for the audience {self.workloads.audience}") from None
        except jwt.ImmatureSignatureError:
            raise _unauthorized("is not valid yet: check the clocks") from None
        except (jwt.PyJWTError, ValueError, TypeError, RecursionError):
            return None
        if (subject := _SUBJECT.fullmatch(claims["sub"])) is None:
            return None
        if subject[1] not in self.workloads.namespaces:
            raise _unauthorized(f"is of the namespace {subject[1]}, which is not in sidecar.namespaces")
        return Caller(f"{subject[1]}/{subject[2]}"), expiry


def _unauthorized(fault: str) -> GatewayError:
    return GatewayError(401, f"the ServiceAccount token {fault}")


def _public_keys(jwks: str) -> dict[str | None, jwt.PyJWK]:
    try:
        keys = jwt.PyJWKSet(json.loads(jwks)["keys"]).keys
    except (jwt.PyJWTError, ValueError, LookupError, TypeError, AttributeError):
        keys = []
    usable = {key.key_id: key for key in keys if key.algorithm_name in _ALGORITHMS}
    if not usable:
        log.warning("The snapshot has no usable key of the cluster, so every ServiceAccount token is refused")
    return usable
