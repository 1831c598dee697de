"""The limit on open files, of which each connection takes one."""

import contextlib
import logging
import math
import sys
from time import monotonic

from corral_gateway.errors import GatewayError

log = logging.getLogger(__name__)

# Shares of the limit. The rest is kept for probes, imports and the chat store.
CLIENTS_UP_TO = 3 / 4
HANDSHAKES_UP_TO = 7 / 8
SERVERS_UP_TO = 15 / 16
ADMINS_UP_TO = 31 / 32
CAUSE = "too_many_connections"

_ENOUGH = 2**20
_LOG_EVERY_SECONDS = 10.0
_logged_at = -math.inf

if sys.platform == "win32":

    def raise_limit() -> None:
        """Windows has no such limit on sockets."""

    def _limit() -> int:
        return sys.maxsize

else:
    import resource

    def raise_limit() -> None:
        """Raises the soft limit, which is often 1,024, towards the hard one."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _ENOUGH if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH)
        with contextlib.suppress(ValueError, OSError):  # macOS may allow less than it says
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))

    def _limit() -> int:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def share_in_use(newest_descriptor: int) -> float:
    """At least this share of the limit is open, as the kernel hands out the lowest free number."""
    return newest_descriptor / _limit()


def exhausted() -> GatewayError:
    """The error for a connection that there is no file for. It is logged, at most every few seconds."""
    global _logged_at
    message = f"the gateway has too many connections for its limit of {_limit():,} open files"
    if monotonic() > _logged_at + _LOG_EVERY_SECONDS:
        _logged_at = monotonic()
        log.warning("Refusing requests: %s. Raise the hard limit (ulimit -Hn), or add gateways", message)
    return GatewayError(503, message, retry_after=2, cause=CAUSE)
