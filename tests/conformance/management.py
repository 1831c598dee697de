"""The routes that change a store. Every name that could be fetched or sent is on the loopback registry."""

import hashlib

from tests.conformance.shapes import API_JSON
from tests.conformance.table import Differs, Request, case, labelled, ollama_error

_REMOTE = "$REGISTRY/library"
_BLOB = "/api/blobs/sha256:" + "0" * 64
_WAYS = (("streamed", True), ("plain", False))
_ROUTES = ("/api/pull", "/api/create", "/api/copy", "DELETE /api/delete")
_MISSING_FILE = Differs(
    "missing-file", ollama_error(400)._replace(content_type="application/json"), "lacks the file"
)


def _upload(content):
    return Request(f"/api/blobs/sha256:{hashlib.sha256(content).hexdigest()}", content)


def _copy(name):
    return Request("/api/copy", {"source": "minilm", "destination": name})


def _pull(name, **fields):
    return {"model": f"{_REMOTE}/{name}", "insecure": True, **fields}


CASES = [
    *(case(way, "/api/pull", _pull("minilm", stream=stream), says="success") for way, stream in _WAYS),
    case("legacy name", "/api/pull", _pull("", model="") | {"name": f"{_REMOTE}/minilm"}, says="success"),
    case("unknown model, plain", "/api/pull", _pull("absent", stream=False), 500, "does not exist"),
    case("unknown model, streamed", "/api/pull", _pull("absent"), says="does not exist"),
    case("malformed name", "/api/pull", _pull("minilm:"), 400),
    *(
        case(way, "/api/create", {"model": way, "from": "minilm", "stream": stream}, says="success")
        for way, stream in _WAYS
    ),
    case("malformed name", "/api/create", {"model": "made:", "from": "minilm"}, 400),
    case("from nothing", "/api/create", {"model": "made", "stream": False}, 400, differs=labelled(API_JSON)),
    case("unknown base", "/api/create", {"model": "made", "from": f"{_REMOTE}/absent", "stream": False}, 500),
    case(
        "from a missing file",
        "/api/create",
        {"model": "made", "files": {"a.gguf": _BLOB[11:]}},
        differs=_MISSING_FILE,
    ),
    case("", "/api/copy", _copy("copy").body),
    case("a new copy", "/api/show", {"model": "shown"}, after=(_copy("shown"),)),
    case("unknown source", "/api/copy", {"source": "absent", "destination": "copy"}, 404, "not found"),
    case("malformed source", "/api/copy", {"source": "minilm:", "destination": "copy"}, 400),
    case("malformed destination", "/api/copy", _copy("copy:").body, 400),
    case("", "DELETE /api/delete", {"model": "old"}, after=(_copy("old"),)),
    case("legacy name", "DELETE /api/delete", {"model": "", "name": "older"}, after=(_copy("older"),)),
    case(
        "a deleted model",
        "/api/show",
        {"model": "gone"},
        404,
        after=(_copy("gone"), Request("DELETE /api/delete", {"model": "gone"})),
    ),
    case("unknown model", "DELETE /api/delete", {"model": "absent"}, 404, "model 'absent' not found"),
    case("malformed name", "DELETE /api/delete", {"model": "old:"}, 400),
    *(case("no body", line, None, 400, "missing request body") for line in _ROUTES),
    *(case("bad JSON", line, b"{", 400) for line in _ROUTES),
    *(case("no model", line, {}, 400) for line in _ROUTES),
    *(case("", f"GET {line.split()[-1]}", None, 405) for line in _ROUTES),
    case("", "/api/push", _pull("absent"), differs=Differs("no-push", ollama_error(501), "does not push")),
    case("", f"HEAD {_BLOB}", None, 404),
    case("wrong digest", _BLOB, b"weights", 400, "digest mismatch"),
    case("", "/api/blobs/sha256:1", b"weights", 400, "invalid digest format"),
    case("new", _upload(b"new").line, b"new", 201),
    case("stored", _upload(b"old").line, b"old", after=(_upload(b"old"),)),
    case("stored", f"HEAD {_upload(b'old').line}", after=(_upload(b"old"),)),
]

WITHOUT_FLAGS = [
    case(
        "",
        "DELETE /api/delete",
        {"model": "minilm"},
        differs=Differs("guarded-delete", ollama_error(403), "--allow-delete"),
    ),
]
