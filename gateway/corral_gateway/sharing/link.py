"""The connections to Valkey. Every failure leaves here as LinkLost."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from importlib.resources import files
from typing import Any

import msgspec
from valkey.asyncio import Valkey
from valkey.exceptions import AuthenticationError, ResponseError, ValkeyError

from corral_gateway.sharing.peer_messages import Beat, Freed, News, Took

# A gateway that is silent for this long has lost what it held.
LIFETIME = 3.0
# Valkey answers within a millisecond. Requests wait for it, so past this we do without.
PATIENCE = 0.5

_news = msgspec.msgpack.Decoder(News)
_balances = msgspec.json.Decoder(list[tuple[bool, float, float]])


class LinkLost(Exception):
    """Its text never holds the URL."""


class Link:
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
        self._name = secrets.token_hex(8)
        self._joins = 0
        self._script = ""

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        pool = self._pool
        self._joins += 1
        self._asking, self._listening = pool.make_connection(), pool.make_connection()
        try:
            with _losses(self._password):
                async with asyncio.timeout(4 * PATIENCE):
                    await self._listening.send_command("SUBSCRIBE", f"corral:news:{self._name}")
                    await self._listening.read_response()
                    script = files(__package__).joinpath("exchange.lua").read_text()
                    await self._asking.send_command("SCRIPT", "LOAD", script)
                    self._script = await self._asking.read_response()
            yield
        finally:
            for connection in (self._asking, self._listening):
                await connection.disconnect(nowait=True)

    async def exchange(
        self, counters: Sequence[Any], quotas: Sequence[Any], news: News, lifetime: float = LIFETIME
    ) -> tuple[int, list[int], list[tuple[bool, float, float]]]:
        """See exchange.lua. Gives the number of gateways, the slots granted, and a balance for each ask."""
        encode = msgspec.json.encode
        words = (
            self._name,
            b"%012d" % self._joins,
            lifetime,
            encode(counters),
            encode(quotas),
            msgspec.msgpack.encode(news),
        )
        with _losses(self._password):
            await self._asking.send_command("EVALSHA", self._script, 0, *words)
            gateways, granted, balances = await self._asking.read_response()
        return gateways, _numbers(granted), _balances.decode(balances)

    async def listen(self) -> AsyncIterator[tuple[bytes, list[Took], list[Freed], Beat | None]]:
        while True:
            with _losses(self._password):
                sender, granted, payload = (await self._listening.read_response())[2].split(b" ", 2)
            try:
                news = _news.decode(payload)
            except msgspec.DecodeError:  # from another release; the counts still hold
                continue
            counts = zip(news.wanted, _numbers(granted), strict=True)
            yield sender, [took for some, count in counts for took in some[:count]], news.freed, news.beat


def _numbers(text: bytes) -> list[int]:
    return [*map(int, text.split(b","))] if text else []


@contextlib.contextmanager
def _losses(password: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError:
        raise LinkLost("it refused the password") from None
    except ResponseError as error:
        # An error may quote the command that caused it.
        text = str(error).replace(password[:32], "\0").partition("\0")[0] if password else str(error)
        raise LinkLost(f"it answered {text[:200]!r}") from None
    except TimeoutError:
        raise LinkLost("it did not answer in time") from None
    except (ValkeyError, OSError, RuntimeError):  # the last is uvloop's, for a write to a closed socket
        raise LinkLost("the connection failed") from None
