"""A workload as the operator may see it: its `scale` subresource, and the autoscalers that name it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from corral_operator.conditions import ConditionState, Reason
from corral_operator.kube import Kind, Kube, KubeError
from corral_pool.snapshot import Scale

_AUTOSCALERS = Kind("autoscaling/v2", "HorizontalPodAutoscaler", "horizontalpodautoscalers")


class Refused(Exception):
    """The workload cannot be scaled until someone changes the cluster."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.condition = ConditionState("False", reason, message)


@dataclass(frozen=True)
class Replicas:
    count: int
    version: str  # the workload's resourceVersion


class Workload:
    """Its calls raise `Refused`, or `KubeError` for a race or an outage."""

    def __init__(self, kube: Kube, scale: Scale) -> None:
        self._kube = kube.in_namespace(scale.namespace or kube.namespace)
        self._kind, self._name = scale.kind, scale.name
        plural = f"{scale.kind.lower()}s"
        self._path = f"{Kind('apps/v1', scale.kind, plural).path(self._kube.namespace)}/{scale.name}/scale"
        self._shown = f"{plural}/{scale.name}/scale"
        self.title = f"{scale.kind} {scale.name}"

    async def read(self) -> Replicas:
        with self._refusals(f"scale {self.title}"):
            found = await self._kube.request("GET", self._path, shown=self._shown)
        return Replicas(found["spec"].get("replicas", 0), found["metadata"]["resourceVersion"])

    async def write(self, wanted: Replicas, *, dry_run: bool = False) -> Replicas:
        """Sets the count, unless the workload is no longer at that version (409)."""
        body = {"metadata": {"resourceVersion": wanted.version}, "spec": {"replicas": wanted.count}}
        query = {"fieldManager": "corral-operator"} | ({"dryRun": "All"} if dry_run else {})
        with self._refusals(f"scale {self.title}"):
            found = await self._kube.request("PATCH", self._path, query, body, shown=self._shown)
        return Replicas(wanted.count, found["metadata"]["resourceVersion"])

    async def refuse_autoscalers(self) -> None:
        with self._refusals(f"look for an autoscaler of {self.title}"):
            autoscalers = await self._kube.list_all(_AUTOSCALERS)
        for autoscaler in autoscalers:
            target = autoscaler["spec"]["scaleTargetRef"]
            if (target["kind"], target["name"]) == (self._kind, self._name):
                raise Refused(
                    Reason.AUTOSCALER_CONFLICT,
                    f"{_AUTOSCALERS.name} {autoscaler['metadata']['name']} also scales {self.title};"
                    " delete it or the KEDA ScaledObject that made it, or remove spec.scale",
                )

    @contextmanager
    def _refusals(self, action: str) -> Iterator[None]:
        namespace = self._kube.namespace
        try:
            yield
        except KubeError as error:
            # An admission policy answers 403 too, and no Role would help against that.
            if error.status == 403 and " cannot " in str(error) and " in API group " in str(error):
                entry = f"{{kind: {self._kind}, name: {self._name}, namespace: {namespace}}}"
                message = f"The operator may not {action}; add {entry} to the chart value scaleTargets"
                raise Refused(Reason.SCALE_NOT_ALLOWED, message) from None
            if error.status == 404:
                message = f"There is no {self.title} in namespace {namespace}"
                raise Refused(Reason.WORKLOAD_NOT_FOUND, message) from None
            if error.status in (400, 403, 422):
                raise Refused(Reason.SCALE_FAILED, f"Cannot {action}: {error}") from None
            raise
