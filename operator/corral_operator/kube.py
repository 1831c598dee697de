"""The Kubernetes API of one namespace, as plain JSON.

The generated models are skipped: the compiler wants manifests, and typed objects cost time and memory.
"""

import base64
import json
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import yaml
from kubernetes.aio import client, config

from corral_pool.resources import API_VERSION, ENDPOINT_KIND, ROUTE_KIND

Manifest = dict[str, Any]

_JSON = "application/json"
_METADATA_ONLY = f"{_JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_PAGE_SIZE = 500
_TIMEOUT = aiohttp.ClientTimeout(total=20, connect=5)
_WATCH_SECONDS = 300


@dataclass(frozen=True)
class Kind:
    """A Kubernetes resource type, and where the API server keeps it."""

    api_version: str
    name: str
    plural: str

    def path(self, namespace: str) -> str:
        root = "apis" if "/" in self.api_version else "api"
        return f"/{root}/{self.api_version}/namespaces/{namespace}/{self.plural}"

    def reference(self, metadata: Manifest) -> Manifest:
        """Enough of an object for an Event about it, even if it could not be created."""
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": {"uid": "", **metadata}}


ENDPOINTS = Kind(API_VERSION, ENDPOINT_KIND, "ollamaendpoints")
ROUTES = Kind(API_VERSION, ROUTE_KIND, "modelroutes")
SECRETS = Kind("v1", "Secret", "secrets")
CONFIG_MAPS = Kind("v1", "ConfigMap", "configmaps")
SERVICES = Kind("v1", "Service", "services")
PODS = Kind("v1", "Pod", "pods")
EVENTS = Kind("v1", "Event", "events")
SLICES = Kind("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")


class CredentialsError(Exception):
    """There is no usable way to sign in to the cluster."""


class KubeError(Exception):
    """A call failed. `status` is None when the API server gave no answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the API server is there and will not do it, as opposed to a race or an outage."""
        return self.status not in (None, 401, 404, 409, 429, 502, 503, 504)


async def load_credentials(kubeconfig: Path | None) -> client.Configuration:
    """Loads the named kubeconfig, or the Pod's ServiceAccount. Never $KUBECONFIG or ~/.kube/config."""
    credentials = client.Configuration()
    try:
        if kubeconfig is None:
            config.load_incluster_config(credentials)  # type: ignore[no-untyped-call]
        else:
            await config.load_kube_config(  # type: ignore[no-untyped-call]
                str(kubeconfig), client_configuration=credentials, persist_config=False
            )
    except yaml.YAMLError:
        # The parser's own message quotes the file, which holds credentials.
        raise CredentialsError(f"{kubeconfig} is not valid YAML") from None
    except (config.ConfigException, OSError, TypeError, AttributeError) as error:
        if kubeconfig is None:
            raise CredentialsError(f"no ServiceAccount ({error}) Outside a Pod, pass --kubeconfig.") from None
        raise CredentialsError(f"{kubeconfig} is not a usable kubeconfig: {error}") from None
    return credentials


class Kube:
    """A client for the API server, bound to one namespace."""

    def __init__(self, api: client.ApiClient, namespace: str) -> None:
        self._api = api
        self.namespace = namespace

    def in_namespace(self, namespace: str) -> "Kube":
        return Kube(self._api, namespace)

    async def watch(self, kind: Kind, selector: str = "") -> AsyncIterator[Manifest | None]:
        """Watches for some minutes. Yields None at the start, then each match's and change's metadata."""
        request = await self._api.param_serialize(
            "GET",
            kind.path(self.namespace),
            query_params=[("watch", "1"), ("labelSelector", selector), ("timeoutSeconds", _WATCH_SECONDS)],
            header_params={"Accept": _METADATA_ONLY},
            auth_settings=["BearerToken"],
        )
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + 30, connect=5)
        try:
            async with (await self._api.call_api(*request, _request_timeout=timeout)).response as reply:
                if reply.status != 200:
                    raise KubeError(f"watch {kind.plural}: {_explanation(await reply.read())}", reply.status)
                yield None
                rest = b""
                async for chunk in reply.content.iter_any():
                    *lines, rest = (rest + chunk).split(b"\n")
                    for event in (_parsed(line, f"watch {kind.plural}") for line in lines):
                        if event["type"] == "ERROR":
                            return
                        yield event["object"]
        except (aiohttp.ClientError, TimeoutError):
            raise KubeError(f"watch {kind.plural}: no answer from the API server") from None

    async def list_all(self, kind: Kind, selector: str = "") -> list[Manifest]:
        """Lists every match, through all pages, or raises: it never returns a part of them."""
        items: list[Manifest] = []
        query = {"limit": str(_PAGE_SIZE), "labelSelector": selector}
        while True:
            page = await self._call("GET", kind, query=query)
            for item in page["items"]:
                # Items of the built-in kinds come without these two.
                item.update(apiVersion=kind.api_version, kind=kind.name)
                item["metadata"].pop("managedFields", None)
                items.append(item)
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return items

    async def get(self, kind: Kind, name: str, *, metadata_only: bool = False) -> Manifest | None:
        try:
            return await self._call(
                "GET", kind, f"/{name}", accept=_METADATA_ONLY if metadata_only else _JSON
            )
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def save(self, kind: Kind, manifest: Manifest) -> Manifest:
        """Creates an object or, if it has a resourceVersion, replaces just that version. 409 otherwise."""
        body = {"apiVersion": kind.api_version, "kind": kind.name, **manifest}
        if "resourceVersion" in manifest["metadata"]:
            return await self._call("PUT", kind, f"/{manifest['metadata']['name']}", body=body)
        return await self._call("POST", kind, body=body)

    async def patch_status(self, kind: Kind, seen: Manifest, status: Manifest) -> Manifest:
        """Replaces the whole status, unless the resource has changed since it was `seen` (409)."""
        dropped = dict.fromkeys(seen.get("status", {}))
        body = {
            "metadata": {"resourceVersion": seen["metadata"]["resourceVersion"]},
            "status": dropped | status,
        }
        patched = await self._call("PATCH", kind, f"/{seen['metadata']['name']}/status", body=body)
        patched["metadata"].pop("managedFields", None)
        return patched

    async def _call(
        self,
        method: str,
        kind: Kind,
        suffix: str = "",
        query: dict[str, str] | None = None,
        body: Manifest | None = None,
        accept: str = _JSON,
    ) -> Manifest:
        path = kind.path(self.namespace) + suffix
        return await self.request(method, path, query, body, accept, shown=f"{kind.plural}{suffix}")

    async def request(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Manifest | None = None,
        accept: str = _JSON,
        shown: str = "",
    ) -> Manifest:
        """Calls any path, also outside the namespace. Errors call it `shown`."""
        content_type = "application/merge-patch+json" if method == "PATCH" else _JSON
        request = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": accept, "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        what = f"{method} {shown or path}"
        try:
            response = await self._api.call_api(*request, _request_timeout=_TIMEOUT)
            content = await response.read()  # type: ignore[no-untyped-call]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise KubeError(f"{what}: no answer from the API server: {str(error) or 'timed out'}") from None
        if response.status >= 300:
            raise KubeError(f"{what}: {response.status} {_explanation(content)}", response.status)
        return _parsed(content, what)


def secret_entries(secret: Manifest | None) -> dict[str, bytes]:
    return {name: base64.b64decode(value) for name, value in (secret or {}).get("data", {}).items()}


def with_entries(secret: Manifest, entries: Mapping[str, bytes]) -> Manifest:
    """The Secret with these entries and no others."""
    return {**secret, "data": {name: base64.b64encode(value).decode() for name, value in entries.items()}}


def _parsed(content: bytes, what: str) -> Manifest:
    """Parses an answer. One that is not JSON, such as a proxy's own page, counts as an outage."""
    try:
        answer: Manifest = json.loads(content)
    except ValueError:
        raise KubeError(f"{what}: the answer is not JSON") from None
    return answer


def _explanation(content: bytes) -> str:
    try:
        return str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError):
        return content[:200].decode(errors="replace").strip()
