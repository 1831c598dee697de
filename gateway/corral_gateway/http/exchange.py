"""One HTTP request and its reply, over plain ASGI. However it ends, it is answered and recorded once."""

import asyncio
import itertools
import logging
import secrets
import traceback
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic
from typing import TYPE_CHECKING

from starlette.types import Message, Receive, Scope, Send

from corral_gateway.access.body_budget import BodyBudget
from corral_gateway.access.keys import NOBODY
from corral_gateway.errors import Aborted, GatewayError, client_left, internal_error
from corral_gateway.http.body import BodyReader, too_large
from corral_gateway.http.uvicorn_transport import STATE_KEY, ClientTransport
from corral_gateway.wire.operations import dialect_of

if TYPE_CHECKING:  # a sidecar does not load the inference core
    from corral_gateway.inference.job import Outcome, Placement, Trace

log = logging.getLogger(__name__)

Header = tuple[bytes, bytes]

# Tells a Corral that forwards to us how long its client may leave the reply unread.
IDLE_HEADER = b"x-corral-idle-seconds"

_PIECE_BYTES = 2**18
_PROCESS = secrets.token_hex(4).encode()
_requests = itertools.count(1)


class HttpExchange:
    __slots__ = (
        "_budget",
        "_interruption",
        "_reader",
        "_send",
        "_task",
        "began",
        "between_frames",
        "caller",
        "challenge",
        "client_id",
        "headers",
        "id",
        "model",
        "on_end",
        "outcomes",
        "path",
        "placement",
        "receive",
        "reply_headers",
        "route",
        "scope",
        "status",
        "trace",
        "transport",
        "upstream_headers",
    )

    def __init__(self, scope: Scope, receive: Receive, send: Send, budget: BodyBudget) -> None:
        self.scope = scope
        self.receive = receive
        self._send = send
        self._budget = budget
        self._reader: BodyReader | None = None
        self._task: asyncio.Task[object] | None = None  # while the request can be interrupted
        self._interruption: GatewayError | None = None
        self.transport: ClientTransport = scope["state"][STATE_KEY]
        self.began = monotonic()
        self.path: str = scope["path"]
        self.route = ""  # the path with no text of the client's in it, fit for a label
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.caller = NOBODY  # until the authenticator knows better
        self.upstream_headers: dict[str, str] = {}  # the headers that a server may see
        # The id is our own, since a client's need not be unique.
        self.id = b"%s-%x" % (_PROCESS, next(_requests))
        self.client_id = ""  # the X-Request-Id that it came with, if that is fit for the log
        self.reply_headers: list[Header] = [(b"x-request-id", self.id)]
        self.challenge = b"Bearer"  # sent with a 401
        self.status = 0  # as sent; 0 until the reply has begun
        self.between_frames = False  # the reply is a stream that an error frame could end now
        self.outcomes: list[Outcome] = []  # of the jobs that ran for this request
        # Of the job that is under way, if any. It has no placement while it waits.
        self.model = ""
        self.placement: Placement | None = None
        self.trace: Trace | None = None
        # Told once, with no await after the last byte, so that a scrape after the reply includes it.
        self.on_end: Callable[[HttpExchange, GatewayError | None], None] | None = None

    async def serve(self, handler: Callable[["HttpExchange"], Awaitable[None]]) -> None:
        """Runs the handler, which is cancelled if the client leaves, and answers for whatever it raises."""
        self._task = task = asyncio.current_task()
        assert task is not None
        self.transport.on_lost = self.interrupt
        try:
            await handler(self)
            return
        except GatewayError as raised:
            error = raised.detached()
        except asyncio.CancelledError:
            task.uncancel()
            error = self._interruption or Aborted(
                503, "the gateway shut down before the answer was complete", retry_after=1
            )
        except Exception as bug:
            self._log_bug(bug)
            error = internal_error()
        finally:
            self._task = None
            self.release_body()
            if self.transport.on_lost == self.interrupt:
                self.transport.on_lost = None
        await self.send_error(error)

    def interrupt(self, error: GatewayError) -> None:
        """Ends the request with this error, from outside its task."""
        if self._task is not None and self._interruption is None:
            self._interruption = error
            self._task.cancel()

    async def read_body(self, limit: int) -> bytes:
        """The body, decompressed. The limit holds before and after that.

        One that did not come in a single read counts against the budget until `release_body`.
        """
        declared = int(self.headers.get(b"content-length", 0))
        if declared > limit:
            raise too_large(limit)
        encoding = self.headers.get(b"content-encoding", b"").lower()
        is_plain = encoding in (b"", b"identity")
        if (body := self.transport.take_whole_body()) is None or not is_plain:
            self._reader = reader = BodyReader(
                self._budget, self.caller.account, declared, limit, self.interrupt
            )
            body = await reader.receive(self.receive) if body is None else body
            body = body if is_plain else await reader.decompress(body, encoding)
            reader.mark_whole()
        if len(body) > limit:
            raise too_large(limit)
        if self.transport.is_closing():  # it left before this task began, so nothing told us
            raise client_left()
        self.transport.watch_for_close()
        return body

    async def reply(
        self, status: int, content_type: bytes, body: bytes, headers: Iterable[Header] = ()
    ) -> None:
        """Sends a whole reply."""
        self._begin(status, content_type, headers, len(body))
        if len(body) > _PIECE_BYTES:
            await self.write(body, last=True)
        else:
            if not self.transport.is_closing():
                self.transport.write(b"" if self.scope["method"] == "HEAD" else body)
            self._end(None)
            self.transport.end_reply()

    def start(self, content_type: bytes, headers: Iterable[Header] = ()) -> None:
        """Begins a stream, whose writes must be whole frames. The head goes out with the first."""
        self._begin(200, content_type, headers, None)
        self.between_frames = True

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Waits while the client is slow to read, which in turn slows the server."""
        if last:
            if len(data) > _PIECE_BYTES:
                data = await self._write_all_but_the_end(data)
            self._end(None)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    async def send(self, message: Message) -> None:
        """ASGI's `send`, for the replies that others make."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], *self.reply_headers]
            await self._send(message)
        else:
            await self.write(message.get("body", b""), last=not message.get("more_body"))

    def release_body(self) -> None:
        """Stops counting the body against the budget, before the request's end would."""
        if self._reader is not None:
            self._reader.close()
            self._reader = None

    async def send_error(self, error: GatewayError) -> None:
        """Tells the client in its route's dialect, wherever the reply has got to. Every error leaves here."""
        self._end(error)
        transport, dialect = self.transport, dialect_of(self.path)
        if (cycle := transport.cycle) is None or cycle.scope is not self.scope:
            return  # the reply is over, or the client is gone
        if transport.is_closing() or (cycle.response_started and not self.between_frames):
            transport.cut_reply()
        elif cycle.response_started:
            await self.write(dialect.error_frame(error), last=True)
        else:
            headers = [] if error.retry_after is None else [(b"retry-after", b"%d" % error.retry_after)]
            if error.status == 401:
                headers.append((b"www-authenticate", self.challenge))
            elif error.cause == "over_budget":  # or Anthropic's SDK would sleep until the reset, in silence
                headers.append((b"x-should-retry", b"false"))
            body = error.body if error.body and error.content_type else dialect.error_reply(error, self.id)
            await self.reply(error.status, error.content_type or dialect.json_type, body, headers)

    def _begin(self, status: int, content_type: bytes, headers: Iterable[Header], length: int | None) -> None:
        self.status = status
        all_headers = [(b"content-type", content_type), *self.reply_headers, *headers]
        if b"corral-" in self.headers.get(b"via", b""):
            all_headers.append((IDLE_HEADER, b"%g" % self.transport.write_timeout))
        self.transport.write_head(status, all_headers, length)

    async def _write_all_but_the_end(self, data: bytes) -> bytes:
        """Writes a large last part piece by piece, so that a client that leaves during it is on record."""
        self.between_frames = False
        view = memoryview(data)
        *starts, end = range(0, len(data), _PIECE_BYTES)
        for start in starts:
            await self._send(
                {"type": "http.response.body", "body": view[start : start + _PIECE_BYTES], "more_body": True}
            )
            await asyncio.sleep(0)  # a client that keeps up would leave others no turn
        await self.write(b"")
        return data[end:]

    def _end(self, error: GatewayError | None) -> None:
        self._task, on_end, self.on_end = None, self.on_end, None
        if on_end is not None:
            if self.transport.is_closing() and (error is None or isinstance(error, Aborted)):
                error = self.transport.lost_to or error or client_left()
            on_end(self, error)

    def _log_bug(self, bug: BaseException) -> None:
        """Logs where an unexpected error was raised, but not its text, which can quote the request."""
        while isinstance(bug, BaseExceptionGroup):
            bug = bug.exceptions[0]
        place = "".join(traceback.format_tb(bug.__traceback__))
        log.error("Request %s failed with %s. Traceback:\n%s", self.id.decode(), type(bug).__name__, place)
