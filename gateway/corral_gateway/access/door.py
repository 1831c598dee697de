"""What every request passes before its body is read."""

from collections.abc import Sequence

from corral_gateway.access.keys import ANONYMOUS, LOCAL, TOKEN_NAME, Caller, Keyring, key_needed
from corral_gateway.access.origins import host_name, is_local_host, is_local_origin, is_loopback
from corral_gateway.client import Client
from corral_gateway.config.settings import Settings
from corral_gateway.errors import Refusal
from corral_pool.snapshot import Key, hash_key

# Clients call these to find out whether there is an Ollama at all.
OPEN_PATHS = frozenset({"/", "/api/version"})


class Door:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._loopback = is_loopback(settings.host)
        token = settings.token
        self._own_keys = [Key(name=TOKEN_NAME, sha256=hash_key(token.encode()), admin=True)] if token else []
        self._keys_required = bool(token) or settings.under_operator
        self.set_keys((), required=False)

    def set_keys(self, keys: Sequence[Key], *, required: bool) -> None:
        # Never back to open: deleting the last key is meant to lock someone out.
        self._keys_required = self._keys_required or required or bool(keys)
        keyless = None
        if self._loopback and not self._keys_required:
            keyless = LOCAL
        elif self._settings.allow_anonymous:
            keyless = ANONYMOUS
        self.keyring = Keyring([*keys, *self._own_keys], required=self._keys_required, keyless=keyless)

    def admit(self, client: Client) -> Caller:
        host = client.headers.get(b"host", b"").decode("latin-1")
        origin = client.headers.get(b"origin")
        origin_allowed = origin is None or is_local_origin(origin.decode("latin-1"), host)
        if origin is not None and origin_allowed:
            client.reply_headers += [
                (b"access-control-allow-origin", origin),
                (b"access-control-expose-headers", b"*"),
                (b"vary", b"Origin"),
            ]
        caller = self.keyring.identify(client.headers)
        if caller is not None and caller.has_key:
            return caller  # a web page cannot borrow a key, so the two rules below add nothing
        if not origin_allowed:
            raise Refusal(403, "this Origin may not call the gateway")
        if caller is not None and self._loopback and not is_local_host(host_name(host)):
            raise _foreign_host()
        if caller is None and client.path not in OPEN_PATHS and not is_preflight(client):
            raise key_needed()
        return caller or ANONYMOUS

    def admit_admin(self, client: Client) -> None:
        """For the admin port: an admin key whenever keys are on."""
        if not self.keyring.required:
            host = host_name(client.headers.get(b"host", b"").decode("latin-1"))
            if is_loopback(self._settings.admin_host) and not is_local_host(host):
                raise _foreign_host()
            return
        caller = self.keyring.identify(client.headers)
        if caller is None or not caller.has_key:
            raise key_needed()
        if not caller.admin:
            raise Refusal(403, "this needs an admin key")


def _foreign_host() -> Refusal:
    return Refusal(403, "this Host name is not one of the gateway's")


def is_preflight(client: Client) -> bool:
    return client.scope["method"] == "OPTIONS" and b"origin" in client.headers


async def answer_preflight(client: Client) -> None:
    headers = [
        (b"access-control-allow-methods", b"GET,HEAD,POST,PATCH,DELETE"),
        (b"access-control-allow-headers", client.headers.get(b"access-control-request-headers", b"*")),
        (b"access-control-max-age", b"43200"),
    ]
    await client.send({"type": "http.response.start", "status": 204, "headers": headers})
    await client.write(b"", last=True)
