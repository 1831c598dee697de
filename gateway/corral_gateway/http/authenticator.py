"""Finding the caller of a request, and checking its Host and Origin, before its body is read."""

import logging
import posixpath
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, unquote_to_bytes

from corral_gateway import limits
from corral_gateway.access.keys import ANONYMOUS, LOCAL, TOKEN_NAME, Keyring, key_needed, offered_keys
from corral_gateway.access.origins import host_name, is_local_host, is_local_origin, matches
from corral_gateway.config.settings import Settings, is_loopback
from corral_gateway.errors import GatewayError
from corral_gateway.http.exchange import HttpExchange
from corral_gateway.wire.operations import OPERATIONS
from corral_pool.snapshot import Grant, Key, Team, Workloads, hash_key

if TYPE_CHECKING:
    from corral_gateway.access.workloads import WorkloadTokens

log = logging.getLogger(__name__)

# Where the request's scope has the key that the authenticator took off its path.
PATH_KEY = "corral.path_key"
# Clients call the first two to find out whether there is an Ollama at all. The rest is the reference.
OPEN_PATHS = frozenset({"/", "/api/version", "/api", "/api/openapi.yaml"})
_KEY_PREFIX = re.compile(rb"/k/([^/]+)(.*)")
_CLIENT_ID = re.compile(rb"[!-~]{1,%d}" % limits.CLIENT_ID_BYTES)
_SHORTEST_SECRET = 8  # SDKs send shorter words in place of a key, and short ids are in any key by chance
_PASSED_ON = {b"authorization", b"anthropic-version", b"anthropic-beta", b"openai-beta", b"traceparent"}


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loopback = is_loopback(settings.host)
        token = settings.token
        self._own_keys = [Key(name=TOKEN_NAME, sha256=hash_key(token.encode()), admin=True)] if token else []
        self._keys_required = bool(token) or settings.under_operator
        self._tokens: WorkloadTokens | None = None
        self.set_keys((), required=False)

    def set_keys(
        self,
        keys: Sequence[Key],
        *,
        required: bool,
        workloads: Workloads | None = None,
        grants: Sequence[Grant] = (),
        teams: Sequence[Team] = (),
    ) -> None:
        if workloads is None:
            self._tokens = None
            for grant in grants:
                log.warning("Secret %s has no effect: this pool admits no ServiceAccount tokens", grant.name)
        elif self._tokens is None or self._tokens.workloads != workloads:
            from corral_gateway.access.workloads import WorkloadTokens

            self._tokens = WorkloadTokens(workloads)
        # Never back to open: deleting the last key is meant to lock someone out.
        self._keys_required = self._keys_required or required or bool(keys or workloads)
        keyless = None
        if self._loopback and not self._keys_required:
            keyless = LOCAL
        elif self._settings.allow_anonymous:
            keyless = ANONYMOUS
        self.keyring = Keyring(
            [*keys, *self._own_keys],
            required=self._keys_required,
            keyless=keyless,
            tokens=self._tokens,
            grants=grants,
            teams=teams,
        )

    def admit(self, exchange: HttpExchange) -> None:
        """Sets the client's caller, its path without a key, and the headers that may go upstream."""
        path_key = None if exchange.path in OPERATIONS else _clean_path(exchange)
        if (own_id := exchange.headers.get(b"x-request-id")) and self._may_log(own_id, exchange, path_key):
            exchange.client_id = own_id.decode()
        origin_allowed = self._allow_origin(exchange)
        caller = self.keyring.identify(exchange.headers, path_key)
        # A web page cannot borrow a key, so with one the Host and Origin rules add nothing.
        if caller is None or not caller.has_key:
            if not origin_allowed:
                raise GatewayError(403, "this Origin may not call the gateway; see --allow-origin")
            if caller is not None and (self._loopback or self._settings.allow_hosts):
                self._check_host(exchange)
            if caller is None and exchange.path not in OPEN_PATHS and not is_preflight(exchange):
                raise key_needed()
        elif caller.user_header:
            caller = caller.as_user(_user_name(caller.user_header, exchange))
        exchange.caller = caller or ANONYMOUS
        for name in _PASSED_ON & exchange.headers.keys():
            value = exchange.headers[name]
            # Alone, it can only have been our key.
            is_our_key = (
                name == b"authorization"
                and exchange.caller.has_key
                and not path_key
                and b"x-api-key" not in exchange.headers
            )
            if not is_our_key and value.isascii() and not self.keyring.holds_key(value):
                exchange.upstream_headers[name.decode()] = value.decode()

    def _may_log(self, client_id: bytes, exchange: HttpExchange, path_key: bytes | None) -> bool:
        """Whether an id is plain, is none of our keys, and neither holds nor is part of a key beside it."""
        if not _CLIENT_ID.fullmatch(client_id) or self.keyring.holds_key(client_id):
            return False
        for key in filter(None, offered_keys(exchange.headers, path_key)):
            shorter, longer = sorted((key, client_id), key=len)
            if shorter in longer and (len(shorter) >= _SHORTEST_SECRET or self.keyring.holds_key(shorter)):
                return False
        return True

    def _allow_origin(self, exchange: HttpExchange) -> bool:
        """Whether the Origin, if any, may call. If so, the reply gets its CORS headers."""
        if (header := exchange.headers.get(b"origin")) is None:
            return True
        origin, host = header.decode("latin-1"), exchange.headers.get(b"host", b"").decode("latin-1")
        if not (is_local_origin(origin, host) or matches(origin, self._settings.allow_origins)):
            return False
        exchange.reply_headers += [
            (b"access-control-allow-origin", header),
            (b"access-control-expose-headers", b"*"),
            (b"vary", b"Origin"),
        ]
        return True

    def _check_host(self, exchange: HttpExchange) -> None:
        name = host_name(exchange.headers.get(b"host", b"").decode("latin-1"))
        if not (is_local_host(name) or matches(name, self._settings.allow_hosts)):
            raise GatewayError(403, "this Host name is not one of the gateway's; see --allow-host")

    def admit_admin(self, exchange: HttpExchange) -> None:
        """Checks a request to the admin port, which needs an admin key whenever keys are on."""
        if not self.keyring.required:
            if is_loopback(self._settings.admin_host):
                self._check_host(exchange)
            return
        caller = self.keyring.identify(exchange.headers)
        if caller is None or not caller.has_key:
            raise key_needed()
        if not caller.admin:
            raise GatewayError(403, "this needs an admin key")


def _user_name(header: bytes, exchange: HttpExchange) -> str:
    """The person that a trusted key names. Empty if the name is missing or too long."""
    name = exchange.headers.get(header, b"").strip()
    if header == b"x-openwebui-user-name":  # the one header that Open WebUI escapes
        name = unquote_to_bytes(name)
    return name.decode(errors="backslashreplace") if len(name) <= limits.USER_NAME_BYTES else ""


def _clean_path(exchange: HttpExchange) -> bytes | None:
    """Takes `/k/KEY` off the path and returns the key. Ollama would redirect to the clean path."""
    key, path = None, exchange.path
    if found := _KEY_PREFIX.match(exchange.scope["raw_path"]):
        key, path = unquote_to_bytes(found[1]), unquote(found[2].decode("latin-1"))
    # An id keeps its slashes, as it may be a file's path.
    if not path.startswith("/v1/models/") or path == "/v1/models/":
        path = posixpath.normpath("/" + path.lstrip("/"))
    exchange.path = exchange.scope["path"] = path
    exchange.scope[PATH_KEY] = key
    exchange.scope["raw_path"] = quote(path).encode()
    return key


def is_preflight(exchange: HttpExchange) -> bool:
    return exchange.scope["method"] == "OPTIONS" and b"origin" in exchange.headers


async def answer_preflight(exchange: HttpExchange) -> None:
    headers = [
        (b"access-control-allow-methods", b"GET,HEAD,POST,PATCH,DELETE"),
        (b"access-control-allow-headers", exchange.headers.get(b"access-control-request-headers", b"*")),
        (b"access-control-max-age", b"43200"),
    ]
    await exchange.send({"type": "http.response.start", "status": 204, "headers": headers})
    await exchange.write(b"", last=True)
