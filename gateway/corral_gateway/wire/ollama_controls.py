"""What Corral sets in every request to Ollama's /api, whichever dialect the client spoke."""

from msgspec import Raw

from corral_gateway.wire.body import Fields, get, get_object
from corral_gateway.wire.cutting import shortened
from corral_gateway.wire.dialect import Destination

_GENERATING = ("/api/chat", "/api/generate")


def with_controls(path: str, fields: Fields, to: Destination) -> Fields:
    """The fields with the route's options, and with Ollama's cutting off unless this attempt is to cut.

    `options` is Raw, or a dict of our own.
    """
    if type(fields.get("truncate")) is Raw:
        get(fields, "truncate", bool)  # the server will not see it, so a wrong type is refused here
    fields = fields | {"truncate": to.cut is not None}
    if path in _GENERATING and not (to.cut and to.cut.by_server):
        fields["shift"] = False
        if to.cut:
            fields = shortened(fields, to.cut.share)
    if to.options:
        options = fields.get("options")
        fields["options"] = (
            options if isinstance(options, dict) else get_object(fields, "options")
        ) | to.options
    if to.keep_alive is not None:
        fields["keep_alive"] = to.keep_alive
    return fields
