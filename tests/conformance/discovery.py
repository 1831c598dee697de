"""The routes that describe a server, and what its router does with any request."""

from tests.conformance.shapes import API_JSON, V1_JSON, Seen
from tests.conformance.table import NO_ROUTE, Differs, Request, case, ollama_error

_FOREIGN = {"Origin": "https://chat.example.com"}
_LOCAL = {"Origin": "http://localhost:3000"}
_PREFLIGHT = {"Access-Control-Request-Method": "POST"}

_MODEL = {"id": "string", "object": "model", "created": "number", "owned_by": "string"}
_SLASH = Differs("slash-in-id", Seen(200, V1_JSON, _MODEL), '"id":"library/smol"')
_CLEANED = Differs("no-redirect", Seen(200, API_JSON, {"version": "string"}))
_BAD_HOST = Differs("explained-403", ollama_error(403), "--allow-host")
_BAD_ORIGIN = Differs("explained-403", ollama_error(403), "--allow-origin")

CASES = [
    *(
        case("", f"{method} {path}")
        for path in ("/", "/api/version", "/api/tags")
        for method in ("GET", "HEAD")
    ),
    case("nothing loaded", "GET /api/ps"),
    case(
        "one loaded",
        "GET /api/ps",
        says="minilm:latest",
        after=(Request("/api/embed", {"model": "minilm"}),),
        settles=True,
    ),
    *(case(model, "/api/show", {"model": model}) for model in ("smol", "smol-tools", "smol-think", "MiniLM")),
    case("verbose", "/api/show", {"model": "minilm", "verbose": True}, says="[CLS]"),
    case("legacy name", "/api/show", {"model": "", "name": "smol", "options": None}),
    case("model wins over name", "/api/show", {"model": "absent", "name": "smol"}, 404),
    case("unknown model", "/api/show", {"model": "absent"}, 404, "model 'absent' not found"),
    case("malformed name", "/api/show", {"model": "smol:"}, 400),
    case("no model", "/api/show", {}, 400, "model is required"),
    case("no body", "/api/show", None, 400, "missing request body"),
    case("bad JSON", "/api/show", b"{", 400),
    case("", "GET /v1/models", says="smol:latest"),
    case("", "GET /v1/models/smol", says='"id":"smol"'),
    case("", "GET /v1/models/absent", None, 404, "not found"),
    case("", "GET /v1/models/smol:", None, 400),
    case("", "GET /v1/models/library/smol", None, 404, differs=_SLASH),
    case("", "GET /v1/models/library%2Fsmol", None, 404, differs=_SLASH),
    *(case("", line, None, 405) for line in ("GET /api/show", "POST /api/tags", "POST /v1/models", "POST /")),
    *(case("", f"GET {path}", None, 404) for path in ("/metrics", "/API/tags", "/api/absent", "/v1/absent")),
    case("", "GET /api/%74ags"),
    case("", "GET /api/version?ts=1"),
    case("", "GET /api/version/", None, 301, differs=_CLEANED),
    case("", "GET /api/status", differs=Differs("no-account", NO_ROUTE)),
    case("a public Host", "GET /api/tags", None, 403, headers={"Host": "llm.example.com"}, differs=_BAD_HOST),
    case("a local Host", "GET /api/tags", headers={"Host": "llm.internal"}),
    case("a foreign Origin", "GET /api/tags", None, 403, headers=_FOREIGN, differs=_BAD_ORIGIN),
    case("a local Origin", "GET /api/tags", headers=_LOCAL),
    case(
        "a foreign Origin", "OPTIONS /api/chat", None, 403, headers=_FOREIGN | _PREFLIGHT, differs=_BAD_ORIGIN
    ),
    case("a local Origin", "OPTIONS /api/chat", None, 204, headers=_LOCAL | _PREFLIGHT),
]
