"""Resolves a Service and its EndpointSlices to one server for each Pod."""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel

from corral_pool.compiler.index import Index, Manifest, name_of, namespace_of, unresolved
from corral_pool.compiler.pods import pod_parallel
from corral_pool.resources import ServiceRef
from corral_pool.resources.errors import problems_in, shown
from corral_pool.snapshot import Server

_NAME_FIELD, _PORT_FIELD = "spec.service.name", "spec.service.port"


class _KubeModel(BaseModel):
    """The few fields that Corral reads of a Kubernetes object."""

    model_config = ConfigDict(alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        return {name: value for name, value in written.items() if value is not None}


class _Port(_KubeModel):
    name: str = ""
    port: int | None = Field(default=None, ge=1, le=65535)
    protocol: str = "TCP"


class _ServiceSpec(_KubeModel):
    type: str = "ClusterIP"
    ports: list[_Port] = []
    ip_families: list[str] = []


class _Service(_KubeModel):
    spec: _ServiceSpec = _ServiceSpec()


class _Conditions(_KubeModel):
    ready: bool = True
    serving: bool = True  # tells the truth when publishNotReadyAddresses forces `ready`
    terminating: bool = False


class _Target(_KubeModel):
    kind: str = ""
    name: str = ""


class _SliceEndpoint(_KubeModel):
    addresses: list[str] = Field(min_length=1)
    conditions: _Conditions = _Conditions()
    target_ref: _Target = _Target()


class _Slice(_KubeModel):
    address_type: str = "IPv4"
    ports: list[_Port] = []
    endpoints: list[_SliceEndpoint] = []


_P = TypeVar("_P", bound=_KubeModel)


@dataclass(frozen=True)
class _NamespaceScope:
    """The namespace that a reference points to. In files, what names none is in the endpoint's own."""

    own_namespace: str
    named: str | None

    def among(self, manifests: Iterable[Manifest]) -> list[Manifest]:
        wanted = self.named or self.own_namespace
        return [
            each for each in manifests if not wanted or (namespace_of(each) or self.own_namespace) == wanted
        ]


def service_servers(reference: ServiceRef, index: Index, own_namespace: str) -> tuple[Server, ...]:
    """The servers behind a Service. `own_namespace` is the endpoint's."""
    if why := index.unreadable.get(reference.namespace or own_namespace):
        raise unresolved("NamespaceNotAllowed", "spec.service.namespace", why)
    scope = _NamespaceScope(own_namespace, reference.namespace)
    service = _service(reference.name, scope, index)
    port_name = _port_name(reference, service)
    family = service.ip_families[0] if service.ip_families else "IPv4"
    slices = [_read(_Slice, manifest) for manifest in scope.among(index.slices_of(reference.name))]
    # Kubernetes gives no meaning to the deprecated FQDN slices.
    slices = [part for part in slices if part.address_type != "FQDN"]
    candidates = [
        (part.address_type != family, _server(member, port.port, reference.name, scope, index))
        for part in slices
        for port in part.ports
        if port.name == port_name and port.port is not None
        for member in part.endpoints
    ]
    if not candidates and any(part.endpoints for part in slices):
        message = f"no Pod of Service {reference.name} has the targetPort of port {reference.port}"
        raise unresolved("PortNotFound", _PORT_FIELD, message)
    # A Pod is in one slice for each IP family, and briefly in two while it moves or is replaced.
    servers: dict[str, Server] = {}
    for _, server in sorted(candidates, key=lambda found: (found[0], not found[1].ready, found[1].url)):
        servers.setdefault(server.name, server)
    return tuple(servers[name] for name in sorted(servers))


def _read(model: type[_P], manifest: Manifest) -> _P:
    try:
        return model.model_validate(dict(manifest))
    except ValidationError as error:
        first = problems_in(error, model)[0]
        message = f"{manifest['kind']} {shown(name_of(manifest))}: {first.field}: {first.message}"
        raise unresolved("InvalidService", _NAME_FIELD, message) from None


def _service(name: str, scope: _NamespaceScope, index: Index) -> _ServiceSpec:
    copies = scope.among(index.copies("Service", name))
    if not copies:
        where = f" in namespace {scope.named}" if scope.named else ""
        raise unresolved("ServiceNotFound", _NAME_FIELD, f"there is no Service {name}{where}")
    if len(copies) > 1:
        raise unresolved("InvalidService", _NAME_FIELD, f"Service {name} is defined more than once")
    service = _read(_Service, copies[0]).spec
    if service.type == "ExternalName":
        message = f"Service {name} is an ExternalName, which has no Pods; set spec.url instead"
        raise unresolved("ExternalNameService", _NAME_FIELD, message)
    return service


def _port_name(reference: ServiceRef, service: _ServiceSpec) -> str:
    """The name of the Service's port, under which slices carry the Pods' own port numbers."""
    ports = [port for port in service.ports if port.protocol == "TCP"]
    for port in ports:
        if reference.port in (port.port, port.name):
            return port.name
    offered = ", ".join(
        f"{port.port} ({shown(port.name)})" if port.name else str(port.port) for port in ports
    )
    message = f"Service {reference.name} has no TCP port {reference.port}; it has {offered or 'none'}"
    raise unresolved("PortNotFound", _PORT_FIELD, message)


def _server(member: _SliceEndpoint, port: int, service: str, scope: _NamespaceScope, index: Index) -> Server:
    try:
        address = ip_address(member.addresses[0])
    except ValueError:
        message = f"an EndpointSlice of Service {service} has an address that is not an IP address"
        raise unresolved("InvalidService", _NAME_FIELD, message) from None
    authority = f"[{address}]:{port}" if address.version == 6 else f"{address}:{port}"
    state = member.conditions
    pods = scope.among(index.copies("Pod", member.target_ref.name)) if member.target_ref.kind == "Pod" else []
    return Server(
        name=member.target_ref.name or authority,
        url=f"http://{authority}",
        ready=state.ready and state.serving and not state.terminating,
        parallel=pod_parallel(pods[0], port) if len(pods) == 1 else None,
        terminating=state.terminating,
    )
