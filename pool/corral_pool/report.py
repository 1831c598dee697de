"""What a gateway says about itself on `GET /status`."""

from typing import Literal

from pydantic import BaseModel

Health = Literal["unknown", "up", "down"]  # unknown: not probed yet


class ServerReport(BaseModel):
    endpoint: str
    name: str
    health: Health
    problem: str = ""  # why it is down; the same words for as long as the cause lasts
    degraded: str = ""  # why it is avoided although it is up; as steady as `problem`
    version: str = ""
    models: list[str] = []  # listed form, sorted; a server that is down keeps its last known
    loaded: list[str] = []


class RouteReport(BaseModel):
    name: str
    servers: int  # how many are up and have a backend's model
    missing: list[str] = []  # backend models that no server has
    mixed_digests: list[str] = []  # backend models whose content differs between the route's servers


class Report(BaseModel):
    revision: int = 0
    digest: str = ""  # of the snapshot held; empty before the first
    servers: list[ServerReport] = []
    routes: list[RouteReport] = []
    mixed_digests: list[str] = []  # models, in listed form, whose content differs between servers
    drained: list[str] = []  # endpoints that it sends nothing to, and has nothing open on
