"""Makes the JSON patch that adds the sidecar to a Pod, or denies the Pod. Pure."""

from typing import Any

from corral_operator.sidecar_settings import DEFAULT_RESOURCES, SidecarSettings

INJECT_LABEL = "corral.dev/inject"
ANY_POOL = "true"  # as the label's value: the pool that admits the Pod's namespace
CA_ANNOTATION = "corral.dev/ca"
CONTAINER = "corral-sidecar"
VOLUME = "corral-token"
PORT = 11434

_MOUNT = "/var/run/secrets/corral.dev"
_TOKEN_SECONDS = 3600
_IMAGE_USER = 10001

Json = dict[str, Any]


class AdmissionDenied(Exception):
    """A Pod cannot have the sidecar. The text tells its author what to change."""


def patch_for(pod: Json, namespace: str, settings: SidecarSettings, ca: str | None = None) -> list[Json]:
    """The patch for a Pod: empty for one that is not ours, or already has the sidecar and this CA."""
    label = _label(pod)
    if label != settings.pool and not (label == ANY_POOL and namespace in settings.namespaces):
        return []
    spec = pod.get("spec", {})
    _check_pod(spec, namespace, settings)
    sidecar = _injected(spec, settings)
    if label == ANY_POOL and not sidecar and _has_sidecar(spec) and _audiences(spec):
        raise AdmissionDenied(
            f"more than one pool admits namespace {namespace}: "
            f"set the label {INJECT_LABEL} to the namespace of one, such as {settings.pool}"
        )
    for container in [*(spec.get("initContainers") or ()), *(spec.get("containers") or ())]:
        if container is not sidecar:
            _check_container(container)
    if sidecar:
        return _annotate_ca(pod, ca)  # a copy of a Pod may have lost its annotations
    if VOLUME in _names(spec.get("volumes")):
        raise AdmissionDenied(f"the sidecar needs the volume name {VOLUME}: rename the Pod's own volume")

    secrets = [name for name in settings.pull_secrets if name not in _names(spec.get("imagePullSecrets"))]
    return [
        # First, so that the Pod's own init containers can use it.
        *_add(spec, "initContainers", [_container(spec, settings)], at="0"),
        *_add(spec, "volumes", [_volume(settings)]),
        *_annotate_ca(pod, ca),
        *_add(spec, "imagePullSecrets", [{"name": name} for name in secrets]),
    ]


def check_injected(pod: Json, namespace: str, settings: SidecarSettings) -> None:
    """Denies a Pod that asked any pool for the sidecar and, after all mutating webhooks, has none."""
    if _label(pod) != ANY_POOL or _has_sidecar(pod.get("spec", {})):
        return
    if namespace in settings.namespaces:
        raise AdmissionDenied(f"the pool in {settings.pool} did not add the sidecar: try again")
    raise AdmissionDenied(
        f"no pool admits namespace {namespace}, so this Pod would have no sidecar: add it to the chart's "
        f"sidecar.namespaces of a pool, such as that in {settings.pool}, or remove the label {INJECT_LABEL}"
    )


def _label(pod: Json) -> str | None:
    labels: dict[str, str] = pod.get("metadata", {}).get("labels") or {}
    return labels.get(INJECT_LABEL)


def _has_sidecar(spec: Json) -> bool:
    return CONTAINER in _names(spec.get("initContainers"))


def _annotate_ca(pod: Json, ca: str | None) -> list[Json]:
    """The patch that puts the CA in an annotation: a Pod can mount that, but not the pool's Secret."""
    annotations = pod["metadata"].get("annotations") or {}
    if ca is None or annotations.get(CA_ANNOTATION) == ca:
        return []
    return [{"op": "add", "path": "/metadata/annotations", "value": annotations | {CA_ANNOTATION: ca}}]


def _check_pod(spec: Json, namespace: str, settings: SidecarSettings) -> None:
    if namespace not in settings.namespaces:
        raise AdmissionDenied(
            f"the pool in {settings.pool} does not admit namespace {namespace}: "
            "add it to the chart's sidecar.namespaces"
        )
    if spec.get("hostNetwork"):
        raise AdmissionDenied(
            "with hostNetwork, the sidecar would lend this Pod's identity to the whole node"
        )
    if (spec.get("os") or {}).get("name") == "windows":
        raise AdmissionDenied("the sidecar runs on Linux only")


def _check_container(container: Json) -> None:
    name = container.get("name")
    if name == CONTAINER:
        raise AdmissionDenied(
            f"the sidecar needs the container name {CONTAINER}: rename or remove that container"
        )
    for port in container.get("ports") or ():
        if (port.get("containerPort"), port.get("protocol", "TCP")) == (PORT, "TCP"):
            raise AdmissionDenied(f"container {name} already uses port {PORT}, which the sidecar needs")
    if VOLUME in _names(container.get("volumeMounts")):
        raise AdmissionDenied(f"container {name} mounts {VOLUME}, a volume name that is the sidecar's alone")


def _audiences(spec: Json) -> list[str | None]:
    return [
        source.get("serviceAccountToken", {}).get("audience")
        for volume in spec.get("volumes") or ()
        if volume.get("name") == VOLUME
        for source in volume.get("projected", {}).get("sources") or ()
    ]


def _injected(spec: Json, settings: SidecarSettings) -> Json | None:
    """The Pod's sidecar, if it has one. It is known by its token, as other webhooks add to what we wrote."""
    containers: list[Json] = spec.get("initContainers") or []
    for container in containers:
        mounts_token = VOLUME in _names(container.get("volumeMounts"))
        if container.get("name") == CONTAINER and mounts_token and settings.audience in _audiences(spec):
            return container
    return None


def _container(spec: Json, settings: SidecarSettings) -> Json:
    return {
        "name": CONTAINER,
        "image": settings.image,
        "imagePullPolicy": settings.pull_policy,
        "restartPolicy": "Always",  # what makes an init container a sidecar
        "command": ["corral"],
        "args": [
            "serve",
            f"--forward-to={settings.forward_url}",
            f"--token-file={_MOUNT}/token",
            "--host=127.0.0.1",
            f"--port={PORT}",
            *([f"--forward-ca={_MOUNT}/ca.crt"] if settings.ca else []),
            *([f"--forward-tls-name={settings.tls_name}"] if settings.tls_name else []),
        ],
        # Services named corral or corral-admin would set these two to a tcp:// URL. Empty means unset.
        "env": [{"name": "CORRAL_PORT", "value": str(PORT)}, {"name": "CORRAL_ADMIN_PORT", "value": ""}],
        # The kubelet's own probes go to the Pod's address, where nothing listens.
        "startupProbe": {
            "exec": {"command": ["python", "-m", "corral_gateway.listening", str(PORT)]},
            "periodSeconds": 1,
            "timeoutSeconds": 5,
            "failureThreshold": 120,
        },
        "resources": _resources(spec, settings),
        "securityContext": _security_context(spec.get("securityContext") or {}),
        "volumeMounts": [{"name": VOLUME, "mountPath": _MOUNT, "readOnly": True}],
    }


def _resources(spec: Json, settings: SidecarSettings) -> Json:
    if settings.resources is not None:
        return settings.resources
    # A Pod's own resources satisfy a quota, and a container's must fit within them.
    return {} if spec.get("resources") else DEFAULT_RESOURCES


def _security_context(pods_own: Json) -> Json:
    context: Json = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    # Any other user is inherited, as some clusters assign each namespace its range.
    if pods_own.get("runAsUser") == 0:
        context |= {"runAsUser": _IMAGE_USER, "runAsGroup": _IMAGE_USER}
    return context


def _volume(settings: SidecarSettings) -> Json:
    token = {"audience": settings.audience, "expirationSeconds": _TOKEN_SECONDS, "path": "token"}
    sources: list[Json] = [{"serviceAccountToken": token}]
    if settings.ca:
        field = {"fieldPath": f"metadata.annotations['{CA_ANNOTATION}']"}
        sources.append({"downwardAPI": {"items": [{"path": "ca.crt", "fieldRef": field}]}})
    return {"name": VOLUME, "projected": {"sources": sources}}


def _add(spec: Json, field: str, items: list[Json], at: str = "-") -> list[Json]:
    if items and not spec.get(field):
        return [{"op": "add", "path": f"/spec/{field}", "value": items}]
    return [{"op": "add", "path": f"/spec/{field}/{at}", "value": item} for item in items]


def _names(items: list[Json] | None) -> list[str | None]:
    return [item.get("name") for item in items or ()]
