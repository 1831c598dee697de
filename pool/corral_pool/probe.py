"""Probes one server: its health, version and models."""

import asyncio
import contextlib
import errno
import hashlib
import socket
import ssl
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import httpx2
import msgspec

from corral_pool.snapshot import Endpoint, Server

TIMEOUT = 3.0
# From 0.32, /api/ps can wait for as long as a model loads.
LOADED_TIMEOUT = 60.0
MAX_REPLY_BYTES = 32 * 2**20
NEVER = "0001-01-01T00:00:00Z"  # Go's zero time
_NO_ROUTE = "no route to host"
_UNTRUSTED = "its TLS certificate is not trusted"

T = TypeVar("T")
Entry = dict[str, Any]


class ProbeFailed(Exception):
    """A probe failed. The text goes into status, so it never quotes the server and stays the same."""


class NoAnswer(ProbeFailed):
    """A probe got no answer: the host is gone or frozen, or perhaps only busy."""


class ProbeRefused(ProbeFailed):
    """The server wants a credential that we do not have."""


class Untrusted(ProbeFailed):
    """The server's TLS certificate is not one that we accept."""


EngineName = Literal["llamacpp", "vllm"]  # as each calls itself in `owned_by`


class Engine(NamedTuple):
    """The program behind an OpenAI server's model, where it is one that we know."""

    name: EngineName
    weights: str  # all that it tells of them, which is less than a digest
    file: str = ""  # the name of llama.cpp's model file, as fine-tunes of one model have the same sizes


class _Meta(msgspec.Struct):
    n_ctx: int | None = None
    n_vocab: Any = None
    n_params: Any = None
    size: Any = None


class _OpenAIModel(msgspec.Struct):
    id: str
    owned_by: Any = None
    max_model_len: int | None = None  # vLLM
    root: Any = None  # vLLM's repository or folder
    meta: _Meta | None = None  # llama.cpp

    @property
    def engine(self) -> Engine | None:
        if self.owned_by == "llamacpp" and (meta := self.meta) and meta.size:
            return Engine("llamacpp", f"{meta.n_vocab} {meta.n_params} {meta.size}")
        return Engine("vllm", str(self.root)) if self.owned_by == "vllm" else None


class _OpenAIListing(msgspec.Struct):
    data: list[_OpenAIModel] | None


class _Props(msgspec.Struct):
    model_path: str


class _Version(msgspec.Struct):
    version: str


class _Listing(msgspec.Struct):
    models: list[Entry] | None


def describe_failure(error: BaseException) -> str:
    """A few fixed words for a network error, from the operating system's error behind it."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"{_UNTRUSTED}: {cause.verify_message}"
        if isinstance(cause, ssl.SSLError):
            return "the TLS handshake failed"
        if isinstance(cause, socket.gaierror):
            return "its name does not resolve"
        if isinstance(cause, OSError) and cause.errno == errno.ECONNREFUSED:
            return "connection refused"
        if isinstance(cause, OSError) and cause.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH):
            return _NO_ROUTE
        if isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        else:
            cause = cause.__cause__ or cause.__context__
    return "the connection failed"


@lru_cache(maxsize=256)
def tls_context(ca: str | None) -> ssl.SSLContext:
    """The TLS context that trusts `ca`, or the system's roots. Cached, as loading the roots is slow."""
    return ssl.create_default_context(cadata=ca) if ca else httpx2.create_ssl_context()


def load_client() -> None:
    """Has httpx2 import now what its first client would, which takes a tenth of a second."""
    httpx2.AsyncHTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), trust_env=False)


def server_client(
    endpoint: Endpoint, server: Server, clients_authorization: str | None = None
) -> httpx2.AsyncClient:
    """An HTTP client for one server, so that cookies never cross. It has no timeout and no redirects."""
    # Plain HTTP gets a context that trusts nothing, which spares loading the roots.
    is_plain = server.url.startswith("http://")
    return httpx2.AsyncClient(
        base_url=server.url,
        headers=endpoint.auth_header(clients_authorization),
        verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if is_plain else tls_context(endpoint.ca),
        trust_env=False,
        timeout=None,
    )


class ProbeTransport(Protocol):
    """Carries the calls to one server, with its credential. It uses no proxy and follows no redirect."""

    async def call(self, path: str, body: bytes, take: Callable[[bytes], None]) -> int:
        """Posts JSON, or with no body gets. Returns the status, and gives `take` the content of a 200."""

    async def aclose(self) -> None: ...


class ClientTransport:
    """The `ProbeTransport` on a `server_client`."""

    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http

    async def call(self, path: str, body: bytes, take: Callable[[bytes], None]) -> int:
        method, headers = ("POST", {"content-type": "application/json"}) if body else ("GET", {})
        async with self._http.stream(method, path, content=body or None, headers=headers) as reply:
            if reply.status_code == 200:
                async for chunk in reply.aiter_bytes():
                    take(chunk)
            return reply.status_code

    async def aclose(self) -> None:
        await self._http.aclose()


def probe_for(endpoint: Endpoint, server: Server, transport: ProbeTransport | None = None) -> "Probe":
    transport = transport or ClientTransport(server_client(endpoint, server))
    return OpenAIProbe(transport, server.versioned) if endpoint.protocol == "OpenAI" else Probe(transport)


class Probe:
    """The read-only calls to one Ollama server."""

    api_root: str | None = None  # what follows the URL in place of /v1, once a listing has shown it

    def __init__(self, transport: ProbeTransport) -> None:
        self._transport = transport

    async def aclose(self) -> None:
        await self._transport.aclose()

    async def ping(self) -> None:
        """Checks that the server answers, with a call that no load holds up."""
        await self.version()

    async def version(self) -> str:
        return (await self._request("/api/version", _Version)).version[:64]

    async def models(self) -> list[Entry]:
        return (await self._request("/api/tags", _Listing)).models or []

    async def engines(self) -> dict[str, Engine]:
        """The engine of each model of the latest listing, where it is known."""
        return {}

    async def loaded(self) -> list[Entry]:
        return (await self._request("/api/ps", _Listing, limit=LOADED_TIMEOUT)).models or []

    async def show(self, model: str, *, verbose: bool = False) -> dict[str, msgspec.Raw]:
        body = msgspec.json.encode({"model": model, "verbose": verbose})
        # It reads the weights' header from disk.
        return await self._request("/api/show", dict[str, msgspec.Raw], body, 5 * TIMEOUT)

    async def _request(self, path: str, shape: type[T], body: bytes = b"", limit: float = TIMEOUT) -> T:
        content = bytearray()

        def take(chunk: bytes) -> None:
            content.extend(chunk)
            if len(content) > MAX_REPLY_BYTES:
                raise ProbeFailed(f"{path} answered more than {MAX_REPLY_BYTES >> 20} MiB")

        try:
            async with asyncio.timeout(limit):
                status = await self._transport.call(path, body, take)
            if status != 200:
                raise (ProbeRefused if status in (401, 403) else ProbeFailed)(f"{path} answered {status}")
            return msgspec.json.decode(bytes(content), type=shape)
        except TimeoutError:
            raise NoAnswer(f"no answer within {limit:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            why = describe_failure(error)
            kinds = {_NO_ROUTE: NoAnswer, _UNTRUSTED: Untrusted}
            raise kinds.get(why.partition(":")[0], ProbeFailed)(why) from error
        except (ValueError, RecursionError):
            raise ProbeFailed(f"the answer to {path} is not what this protocol sends") from None


class OpenAIProbe(Probe):
    """Probes an OpenAI server through /v1/models, and answers in Ollama's terms."""

    def __init__(self, transport: ProbeTransport, versioned: bool) -> None:
        super().__init__(transport)
        self.api_root = None if versioned else "/v1"
        self._listed: dict[str, _OpenAIModel] = {}

    async def ping(self) -> None:
        await self.models()

    async def version(self) -> str:
        return ""

    async def models(self) -> list[Entry]:
        if self.api_root is None:
            try:  # a version at the URL's end may be only a proxy's prefix, as in /team/v2/v1/models
                return await self._models_under("/v1")
            except NoAnswer:
                raise
            except ProbeFailed:
                pass
        return await self._models_under(self.api_root or "")

    async def _models_under(self, root: str) -> list[Entry]:
        listing = await self._request(f"{root}/models", _OpenAIListing)
        self.api_root, self._listed = root, {model.id: model for model in listing.data or ()}
        return [bare_entry(name) for name in self._listed]

    async def engines(self) -> dict[str, Engine]:
        engines = {name: engine for name, model in self._listed.items() if (engine := model.engine)}
        if not any(engine.name == "llamacpp" for engine in engines.values()):
            return engines
        with contextlib.suppress(ProbeFailed):  # a proxy may hide the route
            # A Windows path takes either separator.
            file = PureWindowsPath((await self._request("/props", _Props)).model_path).name
            return {name: engine._replace(file=file) for name, engine in engines.items()}
        return engines

    async def loaded(self) -> list[Entry]:
        """Only checks that the server answers, since no OpenAI server says what it has loaded."""
        await self.ping()
        return []

    async def show(self, model: str, *, verbose: bool = False) -> dict[str, msgspec.Raw]:
        listed = self._listed.get(model) or _OpenAIModel(model)
        return bare_show(listed.max_model_len or (listed.meta.n_ctx if listed.meta else None))


def bare_entry(name: str) -> Entry:
    """An /api/tags entry for a model of which only the name is known. Clients need every field."""
    details = {"format": "", "family": "", "families": None, "parameter_size": "", "quantization_level": ""}
    digest = hashlib.sha256(name.encode()).hexdigest()
    return {
        "name": name,
        "model": name,
        "modified_at": NEVER,
        "size": 0,
        "digest": digest,
        "details": details,
    }


def bare_show(context: int | None, capabilities: Sequence[str] = ()) -> dict[str, msgspec.Raw]:
    """An /api/show answer that claims only what is known."""
    answer = {
        "capabilities": capabilities or ["completion"],
        "model_info": {"general.architecture": "unknown", "unknown.context_length": context}
        if context
        else {},
        "details": {},
        "template": "",
        "parameters": "",
    }
    return {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in answer.items()}
