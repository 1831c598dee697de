"""The Valkey client: one connection for calls, one for messages. It fails only with ValkeyUnavailable."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from importlib.resources import files

import msgspec
from valkey.asyncio import Valkey
from valkey.exceptions import AuthenticationError, ResponseError, ValkeyError

from corral_gateway.access.quota import Balance
from corral_gateway.sharing.peer_messages import Heartbeat, PeerMessage, SlotAcquired, SlotReleased

# A gateway that is silent for this long has lost what it held.
HEARTBEAT_TTL = 3.0
# Valkey answers within a millisecond. Requests wait for it, so past this we do without.
CALL_TIMEOUT = 0.5
# With a gateway's name after it, the channel on which that gateway takes questions.
QUESTIONS = b"corral:questions:"

# A model on a server, its slots, how many we hold and request, whether we queue, and the server if we load.
SlotRow = tuple[str, int, int, int, bool, str | bool]
# A caller, its three limits, its open requests here, the tokens that it owes, those of each admission, and
# the seconds for which its oldest request has waited for a turn, or False.
QuotaRow = tuple[str, int, int, int, int, int, list[int], float | bool]

_message = msgspec.msgpack.Decoder(PeerMessage)
_balances = msgspec.json.Decoder(list[tuple[bool, float, float, bool]])


class ValkeyUnavailable(Exception):
    """A call to Valkey failed. The text never holds the URL, which may have a password."""


class ValkeyClient:
    """One gateway's connections. Each `connected` is a new epoch, which voids what the last one held."""

    def __init__(self, url: str) -> None:
        """Raises ValueError for a bad URL."""
        self._pool = Valkey.from_url(url).connection_pool
        options = self._pool.connection_kwargs
        # We keep the deadlines. The library's would cost a task for each call, and end a quiet subscription.
        options["socket_timeout"] = None
        try:
            self._pool.make_connection()
        except (TypeError, ValkeyError):
            raise ValueError("the URL has an unknown option") from None
        if not (options.get("host") or options.get("path")):
            raise ValueError("the URL names no host")
        self._password: str = options.get("password", "")
        self.name = secrets.token_hex(8)
        self.on_question: Callable[[bytes], None] = lambda message: None
        self._epoch = 0
        self._script = ""

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        pool = self._pool
        self._epoch += 1
        self._commands, self._subscription = pool.make_connection(), pool.make_connection()
        try:
            with as_unavailable(self._password):
                async with asyncio.timeout(4 * CALL_TIMEOUT):
                    channels = f"corral:news:{self.name}", QUESTIONS + self.name.encode()
                    await self._subscription.send_command("SUBSCRIBE", *channels)
                    for _ in channels:
                        await self._subscription.read_response()
                    script = files(__package__).joinpath("exchange.lua").read_text()
                    await self._commands.send_command("SCRIPT", "LOAD", script)
                    self._script = await self._commands.read_response()
            yield
        finally:
            for connection in (self._commands, self._subscription):
                await connection.disconnect(nowait=True)

    async def exchange(
        self,
        slots: Sequence[SlotRow],
        quotas: Sequence[QuotaRow],
        message: PeerMessage,
        ttl: float = HEARTBEAT_TTL,
    ) -> tuple[int, list[int], list[Balance]]:
        """Runs exchange.lua. Gives the number of gateways, the slots granted, and the balances."""
        encode = msgspec.json.encode
        words = (
            self.name,
            b"%012d" % self._epoch,
            ttl,
            encode(slots),
            encode(quotas),
            msgspec.msgpack.encode(message),
        )
        with as_unavailable(self._password):
            await self._commands.send_command("EVALSHA", self._script, 0, *words)
            gateways, granted, balances = await self._commands.read_response()
        return gateways, _numbers(granted), [Balance(*row) for row in _balances.decode(balances)]

    async def listen(
        self,
    ) -> AsyncIterator[tuple[bytes, list[SlotAcquired], list[SlotReleased], Heartbeat | None]]:
        """Yields each peer's message: its name, the slots that it got and released, and its heartbeat."""
        while True:
            with as_unavailable(self._password):
                _, channel, data = await self._subscription.read_response()
            if channel.startswith(QUESTIONS):
                self.on_question(data)
                continue
            sender, granted, payload = data.split(b" ", 2)
            try:
                message = _message.decode(payload)
            except msgspec.DecodeError:  # from another release; the counts still hold
                continue
            counts = zip(message.requested, _numbers(granted), strict=True)
            acquired = [slot for slots, count in counts for slot in slots[:count]]
            yield sender, acquired, message.released, message.heartbeat


def _numbers(text: bytes) -> list[int]:
    return [*map(int, text.split(b","))] if text else []


@contextlib.contextmanager
def as_unavailable(password: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise ValkeyUnavailable("it refused the password") from None
    except ResponseError as error:
        # An error may quote the command that caused it.
        text = str(error).replace(password[:32], "\0").partition("\0")[0] if password else str(error)
        raise ValkeyUnavailable(f"it answered {text[:200]!r}") from None
    except TimeoutError:
        raise ValkeyUnavailable("it did not answer in time") from None
    except (ValkeyError, OSError, RuntimeError):  # the last is uvloop's, for a write to a closed socket
        raise ValkeyUnavailable("the connection failed") from None
