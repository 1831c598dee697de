"""HTTP to one MCP server: no proxy, no redirect, and no reply of unbounded size."""

import ssl
from collections.abc import AsyncIterator

import httpx2

from corral_gateway.api.agent import limits

# Loading the roots is slow, and this module is imported on a thread.
_TLS_CONTEXT = ssl.create_default_context()


class McpHttpClient(httpx2.AsyncClient):
    """The client that the MCP SDK uses, which also keeps the cause of the last failure."""

    def __init__(self, token: str | None) -> None:
        super().__init__(
            # A small compressed reply can be a huge one.
            headers={"Accept-Encoding": "identity"} | ({"Authorization": f"Bearer {token}"} if token else {}),
            verify=_TLS_CONTEXT,
            trust_env=False,
            max_redirects=0,
            timeout=None,  # the callers have deadlines
            event_hooks={"response": [self._check_response]},
        )
        self.received = 0  # bytes, in all replies
        self.failure = ""  # what was wrong with the last reply; the SDK's errors leave out the status

    async def _check_response(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.failure = "" if response.is_success else f"it answered with HTTP {response.status_code}"
            if response.is_redirect:
                self.failure += ", and redirects are not followed"
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            raise self.read_error("it compressed its reply without being asked to")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _BoundedStream(response.stream, self)

    def read_error(self, failure: str) -> httpx2.ReadError:
        """Keeps the cause of a failure, and returns the error to raise for it."""
        self.failure = failure
        return httpx2.ReadError(failure)


class _BoundedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, http: McpHttpClient) -> None:
        self._stream = stream
        self._http = http

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            size += len(chunk)
            self._http.received += len(chunk)
            if size > limits.REPLY_BYTES:
                raise self._http.read_error(f"its reply is over {limits.REPLY_BYTES // 2**20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
