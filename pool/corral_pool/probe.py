"""Asking one server what it has."""

import asyncio
import errno
import socket
import ssl
from functools import cache
from typing import Any, TypeVar

import httpx
import msgspec

from corral_pool.snapshot import Endpoint, Server

TIMEOUT = 3.0
MAX_REPLY_BYTES = 32 * 2**20
_NO_ROUTE = "no route to host"

T = TypeVar("T")
Entry = dict[str, Any]


class ProbeFailed(Exception):
    """Its text goes into status, so it never quotes the server and stays the same while the cause does."""


class NoAnswer(ProbeFailed):
    """The host is gone or frozen, or perhaps only busy."""


class _Version(msgspec.Struct):
    version: str


class _Listing(msgspec.Struct):
    models: list[Entry] | None


def describe_failure(error: BaseException) -> str:
    """A few fixed words for a network error, from the operating system's error behind it."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"its TLS certificate is not trusted: {cause.verify_message}"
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


@cache
def tls_context() -> ssl.SSLContext:
    """Shared, because loading the trust store takes tens of milliseconds and a megabyte."""
    return httpx.create_ssl_context()


class Probe:
    """One client a server, so that cookies and connections never cross."""

    def __init__(self, endpoint: Endpoint, server: Server) -> None:
        self._http = httpx.AsyncClient(
            base_url=server.url,
            headers={"Authorization": f"Bearer {endpoint.token}"} if endpoint.token else {},
            verify=tls_context(),
            trust_env=False,
            timeout=None,
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def version(self) -> str:
        return (await self._ask("/api/version", _Version)).version[:64]

    async def models(self) -> list[Entry]:
        return (await self._ask("/api/tags", _Listing)).models or []

    async def loaded(self) -> list[Entry]:
        return (await self._ask("/api/ps", _Listing)).models or []

    async def show(self, model: str, *, verbose: bool = False) -> dict[str, msgspec.Raw]:
        body = {"model": model, "verbose": verbose}
        # It reads the weights' header from disk.
        return await self._ask("/api/show", dict[str, msgspec.Raw], body, 5 * TIMEOUT)

    async def _ask(self, path: str, shape: type[T], body: Entry | None = None, limit: float = TIMEOUT) -> T:
        content = bytearray()
        try:
            async with (
                asyncio.timeout(limit),
                self._http.stream("POST" if body else "GET", path, json=body) as reply,
            ):
                if reply.status_code != 200:
                    raise ProbeFailed(f"{path} answered {reply.status_code}")
                async for chunk in reply.aiter_bytes():
                    content += chunk
                    if len(content) > MAX_REPLY_BYTES:
                        raise ProbeFailed(f"{path} answered more than {MAX_REPLY_BYTES >> 20} MiB")
            return msgspec.json.decode(bytes(content), type=shape)
        except TimeoutError:
            raise NoAnswer(f"no answer within {limit:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            why = describe_failure(error)
            raise (NoAnswer if why == _NO_ROUTE else ProbeFailed)(why) from error
        except (ValueError, RecursionError):
            raise ProbeFailed(f"the answer to {path} is not what this protocol sends") from None
