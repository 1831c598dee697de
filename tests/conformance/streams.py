"""The differences that show in most replies of a route, and so change many cases."""

import copy
import json

from tests.conformance.shapes import runs
from tests.conformance.table import Differs


def _role_once(ollamas):
    """Of Ollama's frames, the first stands for a run of at least two."""
    first, later = ollamas.body[0], copy.deepcopy(ollamas.body)
    for frame in later:
        for choice in frame["data"]["choices"] if frame["data"] != "[DONE]" else ():
            del choice["delta"]["role"]
    is_single = "tool_calls" in json.dumps(first) or first["data"]["choices"][0]["finish_reason"]
    return ollamas._replace(body=runs([first, *later[bool(is_single) :]]))


def _incomplete(ollamas):
    body = json.loads(json.dumps(ollamas.body).replace('completed"', 'incomplete"'))
    response = body[-1]["data"]["response"] if isinstance(body, list) else body
    response["incomplete_details"] = {"reason": "string"}
    return ollamas._replace(body=body)


ROLE_ONCE = Differs("role-once", _role_once)
INCOMPLETE = Differs("incomplete", _incomplete)
