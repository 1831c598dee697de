"""The calls that change one Ollama's model store."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

import httpx2
import msgspec

from corral_pool.probe import describe_failure

MAX_LINE_BYTES = 2**20
# Ollama says nothing while it checks the digests of a download, which may be hundreds of gigabytes.
SILENCE_SECONDS = 1800.0
_TIMEOUT = httpx2.Timeout(SILENCE_SECONDS, connect=5.0)
_LOOKUP_TIMEOUT = httpx2.Timeout(30.0, connect=5.0)
_LONGEST_ERROR = 1000


class StoreFailed(Exception):
    """A change to a store failed. The text may quote the server; `status` is its own, or 502 or 503."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message[:_LONGEST_ERROR])
        self.status = status


class Progress(msgspec.Struct, frozen=True, omit_defaults=True):
    """One line of progress: a step, or with `digest` the state of one layer."""

    status: str = ""
    digest: str = ""
    total: int = 0
    completed: int = 0


SUCCESS = Progress("success")


class _Line(Progress, frozen=True):
    error: str = ""


class Store:
    """One server's model store, through a `probe.server_client`. Closing an iterator stops the work."""

    def __init__(self, http: httpx2.AsyncClient) -> None:
        self._http = http

    async def aclose(self) -> None:
        await self._http.aclose()

    def pull(self, model: str, *, insecure: bool = False) -> AsyncGenerator[Progress, None]:
        """Pulls a model, yielding every step but `success`. It ends without raising only once stored."""
        return self._follow("/api/pull", {"model": model, "insecure": insecure})

    def create(self, model: str, recipe: Mapping[str, Any]) -> AsyncGenerator[Progress, None]:
        """Creates a model, as `pull` pulls. `recipe` holds the other fields of /api/create."""
        return self._follow("/api/create", {**recipe, "model": model})

    async def has_blob(self, digest: str) -> bool:
        async with self._send("HEAD", f"/api/blobs/{digest}", _LOOKUP_TIMEOUT, (200, 404)) as reply:
            return reply.status_code == 200

    async def copy(self, source: str, destination: str) -> None:
        async with self._call("POST", "/api/copy", {"source": source, "destination": destination}):
            pass

    async def delete(self, model: str) -> None:
        async with self._call("DELETE", "/api/delete", {"model": model}):
            pass

    async def _follow(self, path: str, body: Mapping[str, Any]) -> AsyncGenerator[Progress, None]:
        async with self._call("POST", path, {**body, "stream": True}) as reply:
            async for text in _lines(reply):
                try:
                    line = msgspec.json.decode(text, type=_Line)
                except (ValueError, RecursionError):
                    raise StoreFailed(502, f"the answer to {path} is not what Ollama sends") from None
                if line.error:
                    raise StoreFailed(500, line.error)
                if line.status == SUCCESS.status:
                    return
                yield Progress(line.status, line.digest, line.total, line.completed)
        raise StoreFailed(502, "its answer ended early")

    def _call(
        self, method: str, path: str, body: Mapping[str, Any]
    ) -> contextlib.AbstractAsyncContextManager[httpx2.Response]:
        return self._send(method, path, _TIMEOUT, (200,), msgspec.json.encode(body))

    @contextlib.asynccontextmanager
    async def _send(
        self,
        method: str,
        path: str,
        timeout: httpx2.Timeout,
        expected: tuple[int, ...],
        body: bytes | None = None,
    ) -> AsyncIterator[httpx2.Response]:
        headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
        try:
            async with self._http.stream(
                method, path, content=body, headers=headers, timeout=timeout
            ) as reply:
                if reply.status_code not in expected:
                    raise await _failure(reply)
                yield reply
        except httpx2.ReadTimeout:
            raise StoreFailed(503, f"no answer within {timeout.read:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise StoreFailed(503, describe_failure(error)) from error


async def _lines(reply: httpx2.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in reply.aiter_raw():
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > MAX_LINE_BYTES:
            raise StoreFailed(502, f"a line of its answer is longer than {MAX_LINE_BYTES >> 20} MiB")
        for line in filter(bytes.strip, lines):
            yield line
    if rest.strip():
        yield rest


async def _failure(reply: httpx2.Response) -> StoreFailed:
    status, message = reply.status_code, ""
    with contextlib.suppress(ValueError, RecursionError):
        message = msgspec.json.decode(await anext(_lines(reply), b""), type=_Line).error
    return StoreFailed(status if status >= 400 else 502, message or f"it answered {status}")
