"""The checks that an API server would make around a spec, for manifests that come from files.

They keep a typo in `kind`, `apiVersion` or `metadata` from making a resource vanish in silence.
"""

from collections.abc import Iterator, Mapping, Sequence

from corral_pool.compiler.index import Manifest, is_pool_input, labels_of, section
from corral_pool.manifests.pasted import silent_faults
from corral_pool.resources import API_VERSION, ENDPOINT_KIND, GROUP, ROUTE_KIND, SECRET_LABEL
from corral_pool.resources.errors import closest, shown, unknown_field
from corral_pool.resources.lookalikes import with_cause

_KINDS = (ENDPOINT_KIND, ROUTE_KIND)
_RESOURCE_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_SECRET_FIELDS = ("apiVersion", "kind", "metadata", "data", "stringData", "type", "immutable")
_METADATA_FIELDS = (
    "name",
    "namespace",
    "labels",
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
)
_NEAR = 0.85  # similar enough to be a typo, and not another project's name


def envelope_faults(manifest: Manifest) -> Iterator[str]:
    """The faults around a manifest's spec, each as "field: message"."""
    if pasted := list(silent_faults(manifest)):
        yield from pasted
        return
    if missing := [name for name in ("apiVersion", "kind") if not isinstance(manifest.get(name), str)]:
        yield from (with_cause(f"{name}: is required, as a string", manifest) for name in missing)
        return
    version, kind = manifest["apiVersion"], manifest["kind"]
    group = version.partition("/")[0]
    if closest(group, [GROUP], _NEAR) or (kind in _KINDS and ("." not in group or "corral" in group)):
        if version != API_VERSION:
            yield f"apiVersion: must be {API_VERSION}"
        if kind not in _KINDS:
            guess = closest(kind, _KINDS)
            yield "kind: unknown kind; " + (
                f"did you mean {guess}?" if guess else f"use {' or '.join(_KINDS)}"
            )
        yield from _field_faults(manifest, _RESOURCE_FIELDS)
    elif (version, kind) == ("v1", "Secret"):
        yield from _field_faults(manifest, _SECRET_FIELDS)
        yield from _label_faults(manifest)
    elif SECRET_LABEL in labels_of(manifest) and closest(kind, ["Secret"], 0.8):
        yield "kind: a Secret needs apiVersion v1 and kind Secret"


def _field_faults(manifest: Manifest, known: Sequence[str]) -> Iterator[str]:
    metadata = section(manifest, "metadata")
    for prefix, fields, names in (("", manifest, known), ("metadata.", metadata, _METADATA_FIELDS)):
        for name in fields:
            if name not in names:
                # With no value it may be the tail of one, cut off by a comma or a missing space.
                label = shown(name) if fields[name] is not None or closest(name, names, _NEAR) else "?"
                yield f"{prefix}{label}: {unknown_field(name, names)}"
    if not isinstance(manifest.get("metadata"), Mapping | None):
        yield with_cause("metadata: must be a mapping of fields", manifest["metadata"])
    if not isinstance(metadata.get("labels"), Mapping | None):
        yield with_cause("metadata.labels: must be a mapping of fields", metadata["labels"])


def _label_faults(secret: Manifest) -> Iterator[str]:
    if is_pool_input(secret):
        return
    for label in labels_of(secret):
        if closest(label, [SECRET_LABEL], _NEAR) or str(label).startswith(SECRET_LABEL):
            yield f"metadata.labels: unknown label {shown(label)}; did you mean {SECRET_LABEL}?"
    if SECRET_LABEL in section(section(secret, "metadata"), "annotations"):
        yield f"metadata.annotations: {SECRET_LABEL} must be a label"
