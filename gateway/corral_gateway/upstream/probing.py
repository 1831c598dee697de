"""Probes on the connections that carry jobs. A large pool gets hundreds of them each second."""

import errno
import functools
from collections.abc import Callable

from corral_gateway.errors import GatewayError
from corral_gateway.upstream.connection import Connection, Origin
from corral_pool.probe import Probe, probe_for, tls_context
from corral_pool.snapshot import Endpoint, Server


def watchers_probe(endpoint: Endpoint, server: Server) -> Probe:
    return probe_for(endpoint, server, _Transport(endpoint, server))


class _Transport:
    """One server's `ProbeTransport`. Its connections are its own, so a probe never waits for a job."""

    def __init__(self, endpoint: Endpoint, server: Server) -> None:
        self._url, self._ca = server.url, endpoint.ca
        headers = {"user-agent": "corral", "accept": "*/*"} | endpoint.auth_header()
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._origin: Origin | None = None

    async def call(self, path: str, body: bytes, take: Callable[[bytes], None]) -> int:
        connection = await self._send(path, body)
        try:
            while connection.status == 200 and (data := await connection.read()):
                take(data)
            return connection.status
        finally:
            connection.release()

    async def aclose(self) -> None:
        while self._origin and (connection := self._origin.reuse()):
            connection.close()

    async def _send(self, path: str, body: bytes) -> Connection:
        origin = self._origin = self._origin or self._new_origin()
        head = f"{'POST' if body else 'GET'} {origin.prefix}{path} HTTP/1.1\r\nhost: {origin.host_header}\r\n"
        if body:
            head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        head += f"{self._headers}\r\n"
        return await origin.exchange(lambda connection: connection.request(head.encode(), body), _connect)

    def _new_origin(self) -> Origin:
        try:
            return Origin(self._url, functools.partial(tls_context, self._ca), share_of_files=1)
        except ValueError:
            raise OSError(errno.EINVAL, "the URL has no valid host and port") from None


async def _connect(origin: Origin) -> Connection:
    try:
        return await origin.connect()
    except GatewayError:
        raise OSError(errno.EMFILE, "no file is left for a connection") from None
