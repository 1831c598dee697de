"""What the gateway knows about one server. It outlives config changes."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from corral_pool.names import shown_name
from corral_pool.probe import Engine
from corral_pool.report import Health
from corral_pool.snapshot import Endpoint, Options, Server

T = TypeVar("T")

NOT_READY = "its Pod is not ready"

_VERSION = re.compile(r"v?(\d+)\.(\d+)\.(\d+)")
_WEIGHTS = re.compile(r"^FROM .*sha256-([0-9a-f]{64})$", re.MULTILINE)
_PARSER = re.compile(r"^PARSER \S", re.MULTILINE)
_NUMBER = re.compile(r"^(\w+) +(0|-?[1-9]\d{0,15}|true|false)$", re.MULTILINE)


def context_field(info: dict[str, Any]) -> str:
    """The key of the trained length in a model's `model_info`."""
    return f"{info.get('general.architecture', 'unknown')}.context_length"


@dataclass(frozen=True)
class StoredModel:
    """A model on a server's disk."""

    name: str  # as the server spells it
    digest: str
    entry: dict[str, Any]  # from /api/tags
    show: dict[str, Raw] | None  # None until the server has answered /api/show
    # From a server that lists the name once for each kind of runner. `digest` is the lowest of them all.
    other_digests: frozenset[str] = frozenset()
    # The content has changed since `show`, which stands in until the server has answered again.
    show_is_old: bool = False
    engine: Engine | None = None

    @property
    def lacks_details(self) -> bool:
        return self.show is None or self.show_is_old

    @cached_property
    def digests(self) -> frozenset[str]:
        return self.other_digests | {self.digest}

    @cached_property
    def listed(self) -> str:
        return shown_name(self.name)

    @cached_property
    def modified(self) -> int:
        """When the model was last modified, in Unix time; 0 if unknown."""
        try:
            return max(0, int(datetime.fromisoformat(str(self.entry.get("modified_at"))).timestamp()))
        except (ValueError, OverflowError):
            return 0

    @cached_property
    def info(self) -> dict[str, Any]:
        return self._show_field("model_info", dict) or {}

    @cached_property
    def capabilities(self) -> list[str]:
        return self._show_field("capabilities", list[str]) or []

    @cached_property
    def weights(self) -> str:
        """The digest of the model's weights, which is equal for names that share a runner."""
        found = _WEIGHTS.search(self._show_field("modelfile", str) or "")
        return found[1] if found else self.digest or self.name

    @cached_property
    def template(self) -> str:
        return self._show_field("template", str) or ""

    @cached_property
    def has_parser(self) -> bool:
        """Whether Ollama reads the model's output with a parser of its own, and not by the template."""
        is_harmony = self.info.get("general.architecture") in ("gptoss", "gpt-oss")
        return is_harmony or _PARSER.search(self._show_field("modelfile", str) or "") is not None

    @cached_property
    def parameters(self) -> Options:
        """The whole numbers and switches that are built into the model."""
        return {
            name: msgspec.json.decode(value)
            for name, value in _NUMBER.findall(self._show_field("parameters", str) or "")
        }

    @cached_property
    def longest_context(self) -> int | None:
        length = self.info.get(context_field(self.info))
        return length if isinstance(length, int) and length > 0 else None

    def _show_field(self, name: str, type_: type[T]) -> T | None:
        try:
            return msgspec.json.decode((self.show or {})[name], type=type_)
        except (KeyError, ValueError):
            return None


@dataclass(eq=False)
class LiveServer:
    """One server's config, with what probes and requests have found out about it."""

    endpoint: Endpoint
    config: Server
    probed: Health = "unknown"
    probe_problem: str = ""
    has_answered: bool = False  # a probe, at this address
    silent: bool = False  # down with no connection error, so open calls to it would hang
    misconfigured: bool = False  # when last down, it was for a credential or a certificate
    unlisted: bool = False  # up, but it tells only our clients what it has
    api_root: str | None = None  # as its probe has found it
    inflight: int = 0
    version: str = ""
    # Both by normal name. A server that is down keeps `models`.
    models: dict[str, StoredModel] = field(default_factory=dict)
    loaded: dict[str, dict[str, Any]] = field(default_factory=dict)
    missing_routes: dict[str, float] = field(default_factory=dict)  # and until when that is believed
    loaded_at: float = 0.0  # when `loaded` was asked for
    same_as: str = ""  # the title that an earlier endpoint gives this same server

    @property
    def health(self) -> Health:
        """An unready Pod that answers is up: it may lack only one model, or its node only the API server."""
        is_in_service = self.config.ready or (self.probed == "up" and not self.config.terminating)
        return self.probed if is_in_service else "down"

    @property
    def is_last_resort(self) -> bool:
        """Whether its Pod is not ready, and no model that cannot be pulled explains that."""
        return not self.endpoint.counts_as_ready(self.config)

    @property
    def drains(self) -> bool:
        return self.endpoint.drain or self.config.drain

    @property
    def takes_requests(self) -> bool:
        return self.health == "up" and not self.drains

    @property
    def problem(self) -> str:
        return self.probe_problem if self.config.ready or self.health == "up" else NOT_READY

    @property
    def is_ollama(self) -> bool:
        """Whether this is an Ollama server that lists and describes its models to us."""
        return self.endpoint.protocol == "Ollama" and not self.unlisted

    def own_path(self, path: str) -> str:
        """What follows the server's URL for one of our paths. A URL that ends in a version takes no /v1."""
        return (self.api_root or "") + path.removeprefix("/v1") if self.config.versioned else path

    @property
    def release(self) -> tuple[int, ...]:
        """Its Ollama version as numbers. Empty if unknown, or for a build from source, which says 0.0.0."""
        numbers = tuple(map(int, found.groups())) if (found := _VERSION.match(self.version)) else ()
        return numbers if any(numbers) else ()

    @property
    def shift_reloads(self) -> bool:
        """Whether a request with another `shift` may reload the model."""
        return not (0,) < self.release < (0, 30)

    @property
    def host_name(self) -> str:
        """Its name in the scheduler, which is one for all the endpoints that have it."""
        return self.same_as or self.title

    @cached_property
    def title(self) -> str:
        return f"{self.endpoint.name}/{self.config.name}"
