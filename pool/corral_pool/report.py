"""What a gateway says about itself on `GET /status`.

With `?wait=SECONDS` it is a long poll, which ends as soon as there is more demand than the last report had.
Releases read each other's reports during an upgrade: a new field needs a default.
"""

from typing import Literal

from pydantic import BaseModel

Health = Literal["unknown", "up", "down"]  # unknown: not probed yet
MOST_LISTED = 10  # models that a resource's servers lack, and servers for each


class ServerReport(BaseModel):
    endpoint: str
    name: str
    health: Health
    problem: str = ""  # why it is down; the same words for as long as the cause lasts
    degraded: str = ""  # why it is avoided although it is up; as steady as `problem`
    version: str = ""
    models: list[str] = []  # listed form, sorted; a server that is down keeps its last known
    loaded: list[str] = []
    same_as: str = ""  # endpoint/server under which its slots are counted, if an earlier endpoint has it too
    drained: bool = False  # the snapshot drains this server, and the gateway has nothing open on it


class LackingModel(BaseModel):
    """A model that only some of a resource's servers have."""

    model: str
    servers: list[str]  # the first of those that lack it
    count: int  # all that lack it


class RouteReport(BaseModel):
    name: str
    servers: int  # how many take requests and have a backend's model
    draining: list[str] = []  # the endpoints whose servers would count too, if they did not drain
    lacking: list[LackingModel] = []  # among the servers that each backend selects
    missing: list[str] = []  # backend models that no server has
    mixed_digests: list[str] = []  # backend models whose content differs between the route's servers


class Demand(BaseModel):
    """One gateway's own requests for an endpoint that scales. Listings, probes and warm loads are none."""

    running: int = 0
    waiting: int = 0  # each counts for one endpoint only
    slots: int = 0  # how many of these requests one of its servers takes at once; 0 until that is known
    may_have_more_slots: bool = False  # they are being learned, and no request has found their limit yet
    idle_seconds: float | None = None  # since one last ran on it or wanted to; None if none ever did


class Report(BaseModel):
    revision: int = 0
    digest: str = ""  # of the snapshot held; empty before the first
    servers: list[ServerReport] = []
    routes: list[RouteReport] = []
    mixed_digests: list[str] = []  # models, in listed form, whose content differs between servers
    lacking_by_endpoint: dict[str, list[LackingModel]] = {}  # among an endpoint's Pods; no declared model
    drained: list[str] = []  # endpoints that it sends nothing to, and has nothing open on
    demand: dict[str, Demand] = {}  # by endpoint, for each that scales
