"""Two shortcuts past ASGI, for the relay: a head and a body in one write, and a chunk with no await."""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STATE_KEY = "corral.outlet"


class Outlet:
    """Stands between uvicorn and a client's socket."""

    __slots__ = ("_flow", "_held", "_transport", "hold_next", "is_closing")

    def __init__(self, transport: asyncio.Transport, flow: FlowControl) -> None:
        self._transport = transport
        self._flow = flow
        self._held = b""
        self.hold_next = False  # keep the next write back, to go out with the one after it
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self.hold_next:
            self.hold_next, self._held = False, data
        elif self._held:
            held, self._held = self._held, b""
            self._transport.writelines((held, data))
        else:
            self._transport.write(data)

    def write_chunk(self, data: bytes) -> bool:
        """For a chunked reply under way. False, with nothing written, if the client is behind or gone."""
        if self._flow.write_paused or self._held or self.is_closing():
            return False
        self._transport.write(b"%x\r\n%s\r\n" % (len(data), data))
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class OutletProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        outlet = Outlet(transport, self.flow)
        self.transport = cast(asyncio.Transport, outlet)
        self.app_state = {STATE_KEY: outlet}
