"""Whether the standard OTEL_* variables ask for traces. The SDK is imported only if they do."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from corral_gateway.config.settings import CannotStart

if TYPE_CHECKING:
    from corral_gateway.telemetry.spans import Tracer


def open_tracer(env: Mapping[str, str]) -> "Tracer | None":
    if not wants_traces(env):
        return None
    from corral_gateway.telemetry.spans import Tracer

    try:
        return Tracer()
    except (OSError, ValueError) as error:
        raise CannotStart(f"Cannot set up traces from the OTEL_* variables: {error}") from None


def wants_traces(env: Mapping[str, str]) -> bool:
    def first(*names: str) -> tuple[str, str]:
        found = ((name, env.get(name, "").strip().lower()) for name in names)
        return next(((name, value) for name, value in found if value), ("", ""))

    _, exporter = first("OTEL_TRACES_EXPORTER")
    if first("OTEL_SDK_DISABLED")[1] == "true" or exporter == "none":
        return False
    if exporter not in ("", "otlp"):
        raise CannotStart(f"OTEL_TRACES_EXPORTER is {exporter!r}, but Corral has only otlp and none")
    name, url = first("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    if not (url or exporter):
        return False
    if url and not url.startswith(("http://", "https://")):
        raise CannotStart(f"{name} must be a URL such as http://collector:4318")
    name, protocol = first("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol not in ("", "http/protobuf"):
        raise CannotStart(
            f"{name} is {protocol!r}, but Corral sends traces only as http/protobuf, "
            "which collectors take on port 4318"
        )
    return True
