"""What Corral sets in every request to Ollama's /api, whichever dialect the client spoke."""

from corral_gateway.wire.body import Fields, get_object
from corral_gateway.wire.dialect import Destination


def with_controls(path: str, fields: Fields, to: Destination) -> Fields:
    """The fields with the route's options and `keep_alive`. `options` is Raw, or a dict of our own."""
    if to.options:
        options = fields.get("options")
        options = options if isinstance(options, dict) else get_object(fields, "options")
        fields = fields | {"options": options | to.options}
    if to.keep_alive is not None:
        fields = fields | {"keep_alive": to.keep_alive}
    return fields
