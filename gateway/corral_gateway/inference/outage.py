"""What a job that no server can take is waiting for, and for how long. Pure."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from corral_gateway.inference.job import timeouts_of
from corral_gateway.inference.plans import JobTicket, may_use, targets_of
from corral_gateway.inventory.catalog import Target
from corral_gateway.inventory.inventory import Inventory
from corral_gateway.inventory.servers import LiveServer

_MOST_WATCHED = 8  # servers that are probed at every tick for one model's sake


class Wait(NamedTuple):
    """Why a server may yet take a job."""

    seconds: float  # infinite if only the route's queue timeout ends it
    what: str  # follows "waiting for"
    servers: tuple[LiveServer, ...]  # whose probes would show that it is over


def wait_of(ticket: JobTicket, inventory: Inventory) -> Wait | None:
    """The longest of the ticket's reasons to wait, with servers from them all. None if it has none."""
    waits = [*_waits(ticket, inventory, timeouts_of(ticket.served_model).unavailable)]
    if not waits:
        return None
    servers = [*{server: None for wait in waits for server in wait.servers}]
    return max(waits, key=lambda wait: wait.seconds)._replace(servers=tuple(servers[:_MOST_WATCHED]))


def _waits(ticket: JobTicket, inventory: Inventory, while_down: float) -> Iterator[Wait]:
    for target in ticket.served_model.expected:
        if may_use(ticket, target) and not target.server.endpoint.drain:
            yield from _for_endpoint(target, inventory.servers_of(target.server.endpoint), while_down)
    for server in (target.server for target in targets_of(ticket.plan)):
        if not (server.takes_requests or server.endpoint.drain):
            yield from _for_server(server, while_down)
    # One change of config may have put a new server in place of the old.
    for server in inventory.servers:
        if server.health == "unknown":
            yield Wait(math.inf, f"the first answer of server {server.title}", ())


def _for_endpoint(expected: Target, servers: tuple[LiveServer, ...], while_down: float) -> Iterator[Wait]:
    endpoint = expected.server.endpoint
    if expected.cannot_be_pulled or any(s.takes_requests and expected.key in s.models for s in servers):
        return
    if up := [server for server in servers if server.takes_requests]:
        if expected.declared:
            # It has been pulled before, so a failure may well pass.
            seconds = while_down if expected.declared.problem else math.inf
            yield Wait(seconds, f"server {up[0].title} to pull {expected.label}", servers)
    elif endpoint.scale and expected.declared and not (servers and all(map(_is_misconfigured, servers))):
        yield Wait(math.inf, f"endpoint {endpoint.name} to start a server", servers)
    elif not servers and not endpoint.optional:
        yield Wait(while_down, f"endpoint {endpoint.name} to get a server", ())
    else:
        for server in servers:
            yield from _for_server(server, while_down)


def _for_server(server: LiveServer, while_down: float) -> Iterator[Wait]:
    config = server.config
    if config.drain:  # which the operator ends on seeing the demand
        yield Wait(math.inf, f"server {server.title} to stop draining", ())
    elif config.terminating and server.probed != "down" and not server.endpoint.optional:
        yield Wait(math.inf, f"server {server.title} to be replaced", ())
    elif _is_misconfigured(server):
        return
    elif not (config.ready or config.terminating or server.has_answered):
        yield Wait(math.inf, f"server {server.title} to start", (server,))
    elif not server.endpoint.optional:
        yield Wait(while_down, f"server {server.title} to come back", (server,))


def _is_misconfigured(server: LiveServer) -> bool:
    return server.probed == "down" and server.misconfigured
