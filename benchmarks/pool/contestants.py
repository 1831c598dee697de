"""The ways of spreading chats over the servers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.nginx import Nginx
from benchmarks.common.servers import plain_corral, sharing
from tests.lab.valkey import Valkey


@dataclass(frozen=True)
class Contestant:
    # Starts its programs on the stack, in front of the servers, and gives the URLs that users call.
    start: Callable[[ExitStack, Path, Sequence[str]], Sequence[str]]
    pinned: bool = False  # a user stays with one URL, where otherwise each turn takes the next

    def url(self, urls: Sequence[str], user: int, turn: int) -> str:
        return urls[(user if self.pinned else user + turn) % len(urls)]


def _two_gateways(stack: ExitStack, workdir: Path, servers: Sequence[str]) -> list[str]:
    flags = "--valkey", stack.enter_context(Valkey(workdir)).url
    gateways = [stack.enter_context(plain_corral(workdir, servers, *flags)) for _ in range(2)]
    return [gateway.url for gateway in sharing(gateways)]


BEST = "fixed"
CONTESTANTS = {
    BEST: Contestant(lambda _stack, _workdir, servers: servers, pinned=True),
    "corral": Contestant(
        lambda stack, workdir, servers: [stack.enter_context(plain_corral(workdir, servers)).url]
    ),
    "corral-two-gateways": Contestant(_two_gateways),
    "nginx-round-robin": Contestant(
        lambda stack, workdir, servers: [stack.enter_context(Nginx(workdir, servers)).url]
    ),
    "nginx-least-conn": Contestant(
        lambda stack, workdir, servers: [stack.enter_context(Nginx(workdir, servers, least_conn=True)).url]
    ),
}
