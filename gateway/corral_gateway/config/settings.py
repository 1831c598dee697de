"""How one gateway process was started."""

import ipaddress
import json
import re
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from pathlib import Path
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from corral_gateway.limits import MIB
from corral_pool import GATEWAY_CONFIG
from corral_pool.certificates import HOST_NAME
from corral_pool.duration import SECONDS_IN, parse_duration

TTL_UNITS = ("s", "m", "h", "d")  # `6ms`, meant as months, would delete every chat
_FOR_A_POOL = (
    *("endpoints", "files", "seal_key_file", "snapshot_file", "admin_host", "admin_port", "allow_delete"),
    *("ollama_version", "default_model", "database", "session_ttl", "no_sessions", "sessions_url"),
    *("valkey", "replicas", "request_log", "truncate", "max_context", "timezone", "no_usage", "usage_url"),
)


class CannotStart(Exception):
    """A setting is unusable. The text tells the user what to change."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 2330
    admin_host: str = "127.0.0.1"
    admin_port: int = 2331
    endpoints: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    seal_key_file: Path | None = None
    snapshot_file: Path | None = None
    token: str | None = None
    allow_anonymous: bool = False
    allow_hosts: tuple[str, ...] = ()
    allow_origins: tuple[str, ...] = ()
    allow_delete: bool = False
    truncate: bool = False
    max_context: int | None = None
    ollama_version: str | None = None
    max_body_bytes: int = 100 * MIB
    valkey: str | None = field(default=None, repr=False)
    replicas: int = 1
    request_log: bool = True
    default_model: str | None = None
    database: str | None = field(default=None, repr=False)
    session_ttl: float | None = None  # seconds
    no_sessions: bool = False
    sessions_url: str | None = None
    timezone: str = "UTC"
    no_usage: bool = False
    usage_url: str | None = None
    forward_to: str | None = None
    token_file: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    forward_ca: Path | None = None
    forward_tls_name: str | None = None
    shutdown_delay: float = 0
    shutdown_grace: float = 900

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"\*|[\w+.-]+://[^/\s]+/?", origin) for origin in self.allow_origins):
            raise CannotStart("--allow-origin takes a scheme and a host, such as https://chat.example.com")
        if not all(re.fullmatch(r"[\w*.-]+", host) for host in self.allow_hosts):
            raise CannotStart("--allow-host takes a name with no scheme or port, such as llm.example.com")
        if not (0 <= self.shutdown_delay <= 86400 and 0 <= self.shutdown_grace <= 86400):
            raise CannotStart("--shutdown-delay and --shutdown-grace take seconds, from 0 to 86400")
        if self.forward_to is not None:
            self._check_forwarding(self.forward_to)
            self._check_tls("--forward-to", self.forward_to)
            return
        if self.token_file:
            raise CannotStart("--token-file needs --forward-to")
        if self.ollama_version and not re.fullmatch(r"\d+\.\d+\.\d+", self.ollama_version):
            raise CannotStart("--ollama-version takes three numbers, such as 0.24.0")
        if self.max_context and not self.endpoints:
            raise CannotStart("--max-context needs --endpoint: in a manifest, set spec.maxContext")
        if self.replicas > 1 and not self.valkey:
            raise CannotStart("--replicas needs --valkey")
        if self.snapshot_file and not self.seal_key_file:
            raise CannotStart("--snapshot-file needs --seal-key-file")
        if self.under_operator and (self.endpoints or self.files):
            raise CannotStart("with --seal-key-file the operator owns the pool: leave out --endpoint and -f")
        if not (self.under_operator or self.endpoints or self.files):
            raise CannotStart("name the servers, as in: corral serve --endpoint http://127.0.0.1:11434")
        self._check_stores()

    def _check_stores(self) -> None:
        urls = {"--sessions-url": self.sessions_url, "--usage-url": self.usage_url}
        given = {flag: url for flag, url in urls.items() if url}
        for flag, url in given.items():
            if not _is_address(url):
                raise CannotStart(f"{flag} takes a gateway's address, such as http://chats:2330")
            self._check_tls(flag, url)
        if not given:
            self._check_tls()
        if self.no_sessions and self.sessions_url:
            raise CannotStart("--no-sessions and --sessions-url exclude each other")
        if self.no_usage and self.usage_url:
            raise CannotStart("--no-usage and --usage-url exclude each other")
        if self.usage_url and not self.under_operator:
            raise CannotStart("--usage-url needs --seal-key-file; without one, share a --database")
        if self.session_ttl and not self.keeps_chats:
            raise CannotStart(
                "with --no-sessions or --sessions-url this gateway keeps no chats: leave out --session-ttl"
            )
        if self.database and not (self.keeps_chats or self.keeps_usage):
            raise CannotStart("this gateway keeps neither chats nor usage: leave out --database")

    def _check_tls(self, flag: str = "", url: str = "") -> None:
        """`url` is that of another gateway which this one calls, if any, and `flag` gave it."""
        if bool(self.tls_cert) != bool(self.tls_key):
            raise CannotStart("--tls-cert and --tls-key need each other")
        if (self.forward_ca or self.forward_tls_name) and not url.startswith("https://"):
            raise CannotStart(
                "--forward-ca and --forward-tls-name need an https:// URL in --forward-to, "
                "--sessions-url or --usage-url"
            )
        if self.forward_tls_name and not re.fullmatch(HOST_NAME, self.forward_tls_name):
            raise CannotStart(
                "--forward-tls-name takes a name with no scheme or port, such as corral.llm.svc"
            )
        try:
            host = urlsplit(url).hostname or ""
        except ValueError:
            raise CannotStart(f"{flag} has a malformed IPv6 address") from None
        if self.tls_cert and url.startswith("http://") and not is_loopback(host):
            raise CannotStart(
                f"with --tls-cert, {flag} must be https://, or keys would travel on in clear text"
            )

    def _check_forwarding(self, url: str) -> None:
        if not _is_address(url):
            raise CannotStart("--forward-to takes a gateway's address, such as http://corral.llm:11434")
        for name in _FOR_A_POOL:
            if getattr(self, name) != getattr(Settings, name):
                flag = {"endpoints": "endpoint", "files": "file", "request_log": "no-request-log"}.get(
                    name, name.replace("_", "-")
                )
                raise CannotStart(f"with --forward-to this gateway only forwards: leave out --{flag}")

    @property
    def keeps_chats(self) -> bool:
        return not (self.no_sessions or self.sessions_url)

    @property
    def ledger_url(self) -> str | None:
        """The gateway that keeps this one's usage. Batches for it are sealed, which takes an operator."""
        follows_chats = self.under_operator and not (self.database or self.no_usage)
        return self.usage_url or (self.sessions_url if follows_chats else None)

    @property
    def keeps_usage(self) -> bool:
        """Whether the ledger is in this gateway's database. One replica of several has none by default."""
        return not (self.no_usage or self.usage_url) and bool(self.database or not self.sessions_url)

    @property
    def under_operator(self) -> bool:
        return self.seal_key_file is not None


def _is_address(url: str) -> bool:
    address = re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?/?", url)
    return address is not None and int(address[1] or 0) <= 65535


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_timezone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise CannotStart("--timezone takes a zone that this system knows, such as Europe/Berlin") from None


def read_ttl(text: str) -> float:
    """The seconds that `--session-ttl` stands for."""
    seconds = parse_duration(text, TTL_UNITS)
    if not seconds or seconds > 36500 * SECONDS_IN["d"]:
        raise CannotStart("--session-ttl takes a time above 0 and up to 100 years, such as 90m, 720h or 30d")
    return seconds


def read_token(config: Path | None) -> str | None:
    """Reads `api.auth_token` from the named file, else from ./config.json if there is one."""
    path = config or Path(GATEWAY_CONFIG)
    if config is None and not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CannotStart(f"{path}: {error}") from None
    api = content.get("api", {}) if isinstance(content, dict) else {}
    if config is None and not api and "auth_token" not in json.dumps(content):
        return None  # some other program's config.json
    token = api.get("auth_token") if isinstance(api, dict) else None
    if not isinstance(token, str) or not token.strip():
        raise CannotStart(f'{path}: api.auth_token must be text, as in {{"api": {{"auth_token": "KEY"}}}}')
    if unknown := sorted(api.keys() - {"auth_token"}):
        raise CannotStart(f"{path}: api.{unknown[0]}: unknown field")
    return token.strip()
