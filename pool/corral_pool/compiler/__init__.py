"""Compiles manifests to a snapshot. Pure, and the same for the operator and for `corral serve -f`.

A bad resource gets a verdict that says why, and never stops the others.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from pydantic import BaseModel, Field, ValidationError

from corral_pool.compiler.index import Index, Manifest, Rejected, labels_of, namespace_of
from corral_pool.compiler.keys import compile_keys
from corral_pool.compiler.secrets import upstream_basic, upstream_ca, upstream_token
from corral_pool.compiler.services import service_servers
from corral_pool.names import listed_alias, listed_name, model_key, normal_name, shown_name
from corral_pool.resources import (
    ENDPOINT_KIND,
    LONG_ROUTE_NAME,
    LONGEST_MODEL_PART,
    ROUTE_KIND,
    AgentSpec,
    Auth,
    BackendSpec,
    EndpointSpec,
    ModelSpec,
    RouteSpec,
)
from corral_pool.resources.base import Spec
from corral_pool.resources.errors import problems_in
from corral_pool.resources.labels import Labels, LabelSelector
from corral_pool.snapshot import (
    Agent,
    Backend,
    DeclaredModel,
    Endpoint,
    McpServer,
    Options,
    Protocol,
    Queue,
    Requirement,
    Route,
    Scale,
    Server,
    Snapshot,
    Timeouts,
)
from corral_pool.verdicts import Compiled, Problem, Verdict

_S = TypeVar("_S", bound=Spec)
_T = TypeVar("_T")

_OTHER_VERSION = re.compile(r"/(?!v1$)v\d[\w.]*(/openai)?$")  # /v3, /v1beta/openai


def compile_pool(
    manifests: Iterable[Mapping[str, Any]],
    unreadable: Mapping[str, str] | None = None,
    *,
    pruned: bool = False,
    has_ledger: bool = True,
) -> Compiled:
    """Compiles both kinds, Secrets, Services, EndpointSlices and Pods, in any order, and skips the rest.

    `unreadable` says, by namespace, why its Services are not among the manifests.
    `pruned` says that an API server has dropped misspelt fields. An unknown one is then a newer CRD's,
    perhaps its default, and must not take the resource out of service during an upgrade.
    `has_ledger` says that the gateways keep usage, which a budget needs.
    """
    index = Index(manifests, unreadable or {})
    endpoints, endpoint_verdicts = _endpoints(index, pruned)
    routes, route_verdicts = _routes(index, pruned)
    access = compile_keys(index, has_ledger=has_ledger)
    snapshot = Snapshot(
        endpoints=tuple(sorted(endpoints, key=lambda endpoint: endpoint.name)),
        routes=tuple(sorted(routes, key=lambda route: route.name)),
        keys=tuple(sorted(access.keys, key=lambda key: key.name)),
        keys_required=bool(access.verdicts),
        grants=tuple(access.grants[account] for account in sorted(access.grants)),
        teams=tuple(access.teams[team] for team in sorted(access.teams)),
    )
    verdicts = [*endpoint_verdicts, *route_verdicts, *access.verdicts]
    return Compiled(snapshot, tuple(sorted(verdicts, key=lambda verdict: (verdict.kind, verdict.name))))


def _spec(model: type[_S], manifest: Manifest, pruned: bool) -> _S:
    if manifest.get("spec") is None:
        raise Rejected(Problem("Accepted", "InvalidSpec", "spec", "is required"))
    try:
        return model.model_validate(manifest["spec"], extra="ignore" if pruned else None)
    except ValidationError as error:
        raise Rejected(*problems_in(error, model, "spec")) from None


def _endpoints(index: Index, pruned: bool) -> tuple[list[Endpoint], list[Verdict]]:
    endpoints, verdicts = [], []
    owners: dict[tuple[str, str, str], str] = {}
    for name in index.oldest_first(ENDPOINT_KIND):
        try:
            endpoint, problems = _endpoint(name, index.only(ENDPOINT_KIND, name), index, pruned)
            if scale := endpoint.scale:
                owner = owners.setdefault((scale.kind, scale.namespace, scale.name), name)
                if owner != name:
                    message = f"{scale.kind} {scale.name} is scaled by {ENDPOINT_KIND} {owner}"
                    problems += (Problem("Accepted", "ScaleConflict", "spec.scale.targetRef", message),)
            # With a broken reference it has no servers, however many replicas there are.
            endpoints.append(endpoint.model_copy(update={"scale": None}) if problems else endpoint)
        except Rejected as rejection:
            problems = rejection.problems
        verdicts.append(Verdict(ENDPOINT_KIND, name, problems))
    return endpoints, verdicts


def _endpoint(
    name: str, manifest: Manifest, index: Index, pruned: bool
) -> tuple[Endpoint, tuple[Problem, ...]]:
    """Compiles one endpoint. With a broken reference it stays, with no servers, so its metrics read 0."""
    spec = _spec(EndpointSpec, manifest, pruned)
    endpoint = Endpoint(
        name=name,
        labels=_labels(manifest),
        protocol=spec.protocol,
        routes_only=spec.routes_only,
        parallel=spec.parallel,
        max_loaded_models=spec.max_loaded_models,
        max_context=spec.max_context,
        priority=spec.priority,
        drain=spec.drain,
        optional=spec.optional,
        models=_declared(spec.models),
        scale=_scale(spec, namespace_of(manifest)),
    )
    problems: list[Problem] = []

    def resolve(find: Callable[[_S, Index], _T], reference: _S | None) -> _T | None:
        try:
            return find(reference, index) if reference else None
        except Rejected as rejection:
            problems.extend(rejection.problems)
            return None

    auth = spec.auth or Auth()
    access = {
        "servers": (_url_server(spec.url, spec.protocol),)
        if spec.url
        else resolve(partial(service_servers, own_namespace=namespace_of(manifest)), spec.service),
        "token": resolve(upstream_basic if auth.scheme == "Basic" else upstream_token, auth.secret_ref),
        "token_header": (auth.header or "authorization").lower(),
        "token_scheme": auth.scheme or ("" if auth.header else "Bearer"),
        "forward_client": auth.forward_client,
        "ca": resolve(upstream_ca, spec.tls.ca_secret_ref if spec.tls else None),
    }
    return endpoint if problems else endpoint.model_copy(update=access), tuple(problems)


def _scale(spec: EndpointSpec, own_namespace: str) -> Scale | None:
    if not spec.scale or not spec.service:
        return None
    namespace = spec.service.namespace or own_namespace
    return Scale(
        kind=spec.scale.target_ref.kind,
        name=spec.scale.target_ref.name,
        namespace="" if namespace == own_namespace else namespace,
        **spec.scale.model_dump(exclude={"target_ref"}, exclude_none=True),
    )


def _declared(specs: Iterable[ModelSpec]) -> tuple[DeclaredModel, ...]:
    """The declared models, in the order written. Two spellings of one model are merged."""
    models: dict[str, DeclaredModel] = {}
    for spec in specs:
        key = normal_name(spec.name)
        known = models.get(key) or DeclaredModel(name=listed_name(spec.name))
        models[key] = DeclaredModel(
            name=known.name, warm=known.warm or spec.warm, insecure=known.insecure or spec.insecure
        )
    return tuple(models.values())


class _Labelled(BaseModel):
    labels: Labels = Field(strict=True)


def _labels(manifest: Manifest) -> dict[str, str]:
    """An endpoint's labels, sorted, because the snapshot's digest must not depend on their order."""
    try:
        return dict(sorted(_Labelled(labels=dict(labels_of(manifest))).labels.items()))
    except ValidationError as error:
        raise Rejected(*problems_in(error, _Labelled, "metadata")) from None


def _url_server(url: str, protocol: Protocol) -> Server:
    parts = urlsplit(url)
    default_port = "" if parts.port else ":443" if parts.scheme == "https" else ":80"
    path = parts.path.rstrip("/")
    versioned = protocol == "OpenAI" and bool(_OTHER_VERSION.search(path))
    if protocol == "OpenAI":
        path = path.removesuffix("/v1").rstrip("/")
    return Server(
        name=parts.netloc.lower() + default_port,
        url=f"{parts.scheme}://{parts.netloc}{path}",
        versioned=versioned,
    )


def _routes(index: Index, pruned: bool) -> tuple[list[Route], list[Verdict]]:
    routes, verdicts = [], []
    owners: dict[str, str] = {}
    default: str | None = None
    for name in index.oldest_first(ROUTE_KIND):
        try:
            spec = _spec(RouteSpec, index.only(ROUTE_KIND, name), pruned)
            route, problems = _route(name, spec, owners)
            agent, broken = _agent(spec.agent or AgentSpec(), index)
            problems += broken
            if spec.default and default:
                message = f"{ROUTE_KIND} {default} is the default; this route serves under its own names"
                problems += (Problem("Accepted", "DefaultConflict", "spec.default", message),)
            elif spec.default and route.names:
                default = name
            if route.names:
                routes.append(route.model_copy(update={"default": default == name, "agent": agent}))
        except Rejected as rejection:
            problems = rejection.problems
        verdicts.append(Verdict(ROUTE_KIND, name, problems))
    return routes, verdicts


def _route(name: str, spec: RouteSpec, owners: dict[str, str]) -> tuple[Route, tuple[Problem, ...]]:
    """Compiles one route, and claims in `owners` its names that are free. It serves under those."""
    if spec.model is None and len(name) > LONGEST_MODEL_PART:
        raise Rejected(Problem("Accepted", "InvalidSpec", "metadata.name", LONG_ROUTE_NAME))
    claims = {"spec.model": spec.model} if spec.model else {"metadata.name": name}
    claims |= {f"spec.aliases[{position}]": alias for position, alias in enumerate(spec.aliases)}
    names, problems = [], []
    for field, claim in claims.items():
        listed = listed_alias(claim)
        owner = owners.get(model_key(listed))
        if owner is None:
            owners[model_key(listed)] = name
            names.append(listed)
        elif owner != name:
            message = f"the name {listed} is taken by {ROUTE_KIND} {owner}"
            problems.append(Problem("Accepted", "NameConflict", field, message))
    route = Route(
        name=name,
        names=tuple(names),
        backends=tuple(_backend(backend, spec) for backend in spec.backends),
        keep_alive=spec.keep_alive,
        think_level=spec.think_level,
        capabilities=tuple(dict.fromkeys(spec.capabilities)),
        context_length=spec.context_length,
        truncate=spec.truncate,
        timeouts=Timeouts(**_written(spec.timeouts)),
        queue=Queue(**_written(spec.queue)),
    )
    return route, tuple(problems)


def _agent(spec: AgentSpec, index: Index) -> tuple[Agent, tuple[Problem, ...]]:
    """Compiles a route's agent. A server with a broken token stays, with no URL, so that runs fail."""
    servers: list[McpServer] = []
    problems: list[Problem] = []
    for position, server in enumerate(spec.mcp_servers):
        field = f"spec.agent.mcpServers[{position}].secretRef"
        try:
            url, token = (
                server.url,
                upstream_token(server.secret_ref, index, field) if server.secret_ref else None,
            )
        except Rejected as rejection:
            url, token = "", None
            problems.extend(rejection.problems)
        tools = None if server.tools is None else tuple(server.tools)
        servers.append(McpServer(name=server.name, url=url, tools=tools, token=token))
    agent = Agent(system_prompt=spec.system_prompt, max_steps=spec.max_steps, mcp_servers=tuple(servers))
    return agent, tuple(problems)


def _written(spec: Spec | None) -> dict[str, Any]:
    return spec.model_dump(exclude_none=True) if spec else {}


def _backend(spec: BackendSpec, route: RouteSpec) -> Backend:
    options: Options = _written(route.options) | _written(spec.options)
    selector = spec.endpoint_selector or LabelSelector()
    labels = sorted(selector.match_labels.items())
    return Backend(
        model=shown_name(spec.model),
        weight=spec.weight,
        priority=spec.priority,
        selector=(
            *(Requirement(key=key, operator="In", values=(value,)) for key, value in labels),
            *(Requirement(**term.model_dump()) for term in selector.match_expressions),
        ),
        options=options,
    )
