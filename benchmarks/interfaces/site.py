"""What takes the calls: a gateway with its sidecar, or vllm-router."""

import asyncio
import io
import json
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import aiohttp

from benchmarks.common import manifests
from benchmarks.common.bodies import Prompt
from benchmarks.interfaces.calls import Call, Port, generation, reading
from benchmarks.interfaces.inputs import NUMBER
from benchmarks.interfaces.upstream import FLEET_MODEL, Upstream
from benchmarks.relay.client import KEY, USER_HEADER
from benchmarks.relay.contestants import Relay, VllmRouter, metered_key
from tests.lab.corral import Gateway, Sidecar

METERED_KEY = KEY + "-metered"
KEYS_PER_SERVER, PEOPLE_PER_SERVER = 2.5, 5

_numbers = count(1)


class WrongReply(Exception):
    """A call did not get its whole answer, so its time says nothing."""


@dataclass
class Site:
    name: str
    http: aiohttp.ClientSession
    upstream: Upstream
    programs: Mapping[Port, Relay]  # that a call to each port reaches first
    ports: Mapping[Port, int]

    async def send(self, call: Call, person: int = 0) -> None:
        """Raises WrongReply unless the reply passes the call's check."""
        upstream, before = self.upstream, self.upstream.requests
        upstream.tokens, upstream.steps, upstream.texts = call.tokens, call.steps, call.texts
        body = call.body.replace(NUMBER.encode(), b"%010d" % next(_numbers), 1)
        headers = {"Authorization": f"Bearer {call.key}", USER_HEADER: f"person-{person}"}
        async with self.http.request(
            "POST" if body else "GET",
            f"http://127.0.0.1:{self.ports[call.port]}{call.path}",
            data=io.BytesIO(body) if body else None,
            headers=headers | {"Content-Type": "application/json"},
        ) as response:
            reply = await response.read()
        if response.status != 200 or not call.check(reply):
            raise WrongReply(f"{self.name} answered {call.path} with {response.status}: {reply[-300:]!r}")
        if upstream.requests - before < call.requests:
            raise WrongReply(f"{self.name} sent fewer than {call.requests} requests for {call.path}")

    async def wait_for(self, call: Call) -> None:
        """Sends the call until it passes, for up to a minute."""
        for _ in range(300):
            try:
                await self.send(call)
                return
            except WrongReply:
                await asyncio.sleep(0.2)
        await self.send(call)


async def _started(program: Relay, stack: ExitStack) -> None:
    stack.callback(program.kill)
    await asyncio.to_thread(program.start)  # it probes the canned servers, which run on this loop


async def router_site(
    http: aiohttp.ClientSession, upstream: Upstream, url: str, workdir: Path, stack: ExitStack
) -> Site:
    router = VllmRouter(workdir, url)
    await _started(router, stack)
    return Site("vllm-router", http, upstream, {"client": router}, {"client": router.port})


def _key_names(servers: int) -> list[str]:
    return [f"key-{number}" for number in range(int(servers * KEYS_PER_SERVER))]


def write_pool(workdir: Path, upstream: Upstream) -> None:
    """Writes the manifests that every gateway reads, and rereads when they change."""
    keys = map(manifests.key, _key_names(upstream.pool_size))
    (workdir / "new.json").write_text(manifests.dump([*upstream.resources, metered_key(METERED_KEY), *keys]))
    (workdir / "new.json").replace(workdir / "pool.json")


async def corral_site(
    name: str, command: Path, http: aiohttp.ClientSession, upstream: Upstream, workdir: Path, stack: ExitStack
) -> Site:
    (folder := workdir / name).mkdir()  # two builds must not share a database
    gateway = Gateway(folder, "-f", workdir / "pool.json", env={"OLLAMA_AGENT_TOKEN": KEY}, command=command)
    sidecar = Sidecar(folder, gateway.url, command=command)
    await asyncio.gather(_started(gateway, stack), _started(sidecar, stack))
    programs: dict[Port, Relay] = {"client": gateway, "admin": gateway, "sidecar": sidecar}
    ports: dict[Port, int] = {"client": gateway.port, "admin": gateway.admin_port, "sidecar": sidecar.port}
    site = Site(name, http, upstream, programs, ports)
    # A gateway opens its database after it is ready, and the first case would pay for that.
    await site.wait_for(reading("/v1/sessions", '"sessions"'))
    await site.wait_for(reading("/usage", '"rows"', port="admin"))
    return site


def _all_are_up(health: bytes) -> bool:
    servers = json.loads(health)["servers"]
    return bool(servers["up"] == servers["total"])


async def grow_pool(sites: Sequence[Site], servers: int, prompt: Prompt, workdir: Path) -> None:
    """Adds servers and keys while the gateways run. Then each key and each person has a chat."""
    upstream = sites[0].upstream
    await upstream.grow(servers)
    write_pool(workdir, upstream)
    chat, people = generation("/api/chat", FLEET_MODEL, prompt), servers * PEOPLE_PER_SERVER
    by_key = [replace(chat, key=manifests.secret_of(name)) for name in _key_names(servers)]
    chats = [(each, 0) for each in by_key]
    chats += [(replace(chat, key=METERED_KEY), person) for person in range(people)]
    for site in sites:
        await site.wait_for(by_key[-1])
        await site.wait_for(Call("/v1/health", _all_are_up))
        for start in range(0, len(chats), servers):  # many at once, so that they spread over the servers
            await asyncio.gather(*(site.send(*each) for each in chats[start : start + servers]))
        await site.wait_for(reading("/usage?by=user", '"person-', people, "admin"))
