"""The ways of spreading chats over the servers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.herd import herd
from benchmarks.common.servers import plain_corral, sharing
from tests.lab.corral import Gateway
from tests.lab.ollama import Ollama
from tests.lab.valkey import Valkey


@dataclass(frozen=True)
class Contestant:
    # Starts its programs on the stack, in front of the servers, and gives the URLs that users call.
    start: Callable[[ExitStack, Path, Sequence[Ollama]], Sequence[str]]
    pinned: bool = False  # a user stays with one URL, where otherwise each turn takes the next
    tagged: bool = False  # clients name their conversation to Herd

    def url(self, urls: Sequence[str], user: int, turn: int) -> str:
        return urls[(user if self.pinned else user + turn) % len(urls)]

    def headers(self, conversation: str) -> dict[str, str]:
        return {"X-Herd-Tags": f"session:{conversation}"} if self.tagged else {}

    @property
    def is_herd(self) -> bool:
        return self.start is _herd


def _gateway(stack: ExitStack, workdir: Path, servers: Sequence[Ollama], *flags: str) -> Gateway:
    return stack.enter_context(plain_corral(workdir, [server.url for server in servers], *flags))


def _two_gateways(stack: ExitStack, workdir: Path, servers: Sequence[Ollama]) -> list[str]:
    flags = "--valkey", stack.enter_context(Valkey(workdir)).url
    return [gateway.url for gateway in sharing([_gateway(stack, workdir, servers, *flags) for _ in range(2)])]


def _herd(stack: ExitStack, workdir: Path, servers: Sequence[Ollama]) -> list[str]:
    return [stack.enter_context(herd(workdir, servers))]


BEST = "fixed"
CONTESTANTS = {
    BEST: Contestant(lambda _stack, _workdir, servers: [server.url for server in servers], pinned=True),
    "corral": Contestant(lambda stack, workdir, servers: [_gateway(stack, workdir, servers).url]),
    "corral-two-gateways": Contestant(_two_gateways),
    "herd": Contestant(_herd),
    "herd-tagged": Contestant(_herd, tagged=True),
}
