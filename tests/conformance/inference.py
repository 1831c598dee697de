"""The routes that run a model."""

import gzip
import io
import json
import wave

import httpx
import zstandard

from tests.conformance.shapes import API_JSON, V1_JSON, Seen
from tests.conformance.streams import INCOMPLETE, ROLE_ONCE
from tests.conformance.table import Differs, Request, case, labelled, ollama_error

PROMPT = "Name three animals that live on a farm."
MESSAGES = [{"role": "user", "content": PROMPT}]
OPTIONS = {"temperature": 0, "num_predict": 3}
LONG_TEXT = "cow " * 600

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"], "type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "The weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
# The model is too small to choose a tool, so a schema makes it write the call.
CALL = {
    "type": "object",
    "properties": {"name": {"const": "weather"}, "arguments": CITY},
    "required": ["name", "arguments"],
}

CHAT = {"model": "smol", "messages": MESSAGES, "options": OPTIONS}
GENERATE = {"model": "smol", "prompt": PROMPT, "options": OPTIONS}
EMBED = {"model": "minilm", "input": ["a cow", "a hen"]}
EMBEDDINGS = {"model": "minilm", "prompt": "a cow"}
V1_CHAT = {"model": "smol", "messages": MESSAGES, "temperature": 0, "max_tokens": 3}
COMPLETION = {"model": "smol", "prompt": PROMPT, "temperature": 0, "max_tokens": 3}
RESPONSE = {"model": "smol", "input": PROMPT, "temperature": 0, "max_output_tokens": 3}
VALID = {
    "/api/chat": CHAT,
    "/api/generate": GENERATE,
    "/api/embed": EMBED,
    "/api/embeddings": EMBEDDINGS,
    "/v1/chat/completions": V1_CHAT,
    "/v1/completions": COMPLETION,
    "/v1/embeddings": EMBED,
    "/v1/responses": RESPONSE,
    "/v1/messages": V1_CHAT,
}
EMBEDDING = [path for path in VALID if "embed" in path]
GENERATING = [path for path in VALID if path not in EMBEDDING]


def both_ways(name, path, changes, status=200, says="", **more):
    """The valid request with these changes, plain and streamed."""
    return [
        changed(f"{name}, {way}", path, changes | {"stream": stream}, status, says, **more)
        for way, stream in (("plain", False), ("streamed", True))
    ]


def changed(name, path, changes, status=200, says="", **more):
    body = VALID[path] | changes
    if status == 200 and path == "/v1/chat/completions" and body.get("stream"):
        more.setdefault("differs", ROLE_ONCE)
    if status == 200 and path == "/v1/responses" and body["max_output_tokens"] == 3:
        more.setdefault("differs", INCOMPLETE)
    return case(name, path, body, status, says, **more)


def without(field, path, status, says="", **more):
    body = {name: value for name, value in VALID[path].items() if name != field}
    return case(f"no {field}", path, body, status, says, **more)


def spliced(name, path, text, status=200, says="", **more):
    """The valid request with JSON text after its last field."""
    return case(name, path, f"{json.dumps(VALID[path])[:-1]},{text}}}".encode(), status, says, **more)


def packed(encoding, path, status=200, **more):
    pack = {"gzip": gzip.compress, "zstd": zstandard.compress, "br": bytes}[encoding]
    body = pack(json.dumps(VALID[path]).encode())
    return case(f"marked {encoding}", path, body, status, headers={"Content-Encoding": encoding}, **more)


def _silence():
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(3200))
    return file.getvalue()


def upload(name, fields, status, says="", sound=_silence(), path="/v1/audio/transcriptions", **more):  # noqa: B008
    parts = {key: (None, value) for key, value in fields.items()}
    form = httpx.Request("POST", "/", files=parts | ({} if sound is None else {"file": ('é".wav', sound)}))
    headers = {"Content-Type": form.headers["content-type"]}
    return case(name, path, form.read(), status, says, headers=headers, **more)


def unread(path):
    """For an error that Ollama finds while it reads the request."""
    return labelled(V1_JSON) if path.startswith("/v1/") else None


_VECTORS = {"model": "minilm", "embeddings": [["number"]]} | dict.fromkeys(
    ("total_duration", "load_duration", "prompt_eval_count"), "number"
)
_EMBEDDED = Seen(200, API_JSON, _VECTORS)
_USAGE = {"stream_options": {"include_usage": True}}
_TOOL_CALL = {"model": "smol-tools", "tools": TOOLS}
_THINKER = {"model": "smol-think"}

ANSWERS = [
    *(changed("by default", path, {}) for path in VALID),
    *(row for path in GENERATING for row in both_ways("text", path, {})),
    *(row for path in GENERATING for row in both_ways("respelled", path, {"model": "Library/SMOL:latest"})),
    *(changed("respelled", path, {"model": "MiniLM"}) for path in ("/api/embed", "/v1/embeddings")),
    changed("respelled", "/api/embeddings", {"model": "library/minilm"}),
    changed(
        "in capitals",
        "/api/embeddings",
        {"model": "MiniLM"},
        404,
        differs=Differs("name-case", Seen(200, API_JSON, {"embedding": ["number"]})),
    ),
    *(changed(model, "/api/chat", {"model": model}) for model in ("smol:local", " smol ")),
    changed("full name", "/api/chat", {"model": "x://registry.ollama.ai/library/smol"}),
    changed("with usage", "/v1/chat/completions", _USAGE | {"stream": True}),
    changed("with usage", "/v1/completions", _USAGE | {"stream": True}),
    changed("usage, but plain", "/v1/chat/completions", _USAGE),
    changed("raw", "/api/generate", {"raw": True}),
    changed("logprobs", "/api/chat", {"logprobs": True, "top_logprobs": 2}),
    changed("null options", "/api/embed", {"options": None}),
    changed("think off", "/api/chat", {"think": False}),
    changed("one text", "/api/embed", {"input": "a cow"}),
    changed("fewer dimensions", "/api/embed", {"dimensions": 8}),
    changed("base64", "/v1/embeddings", {"encoding_format": "base64"}),
    *both_ways(
        "tool call",
        "/api/chat",
        _TOOL_CALL | {"format": CALL, "options": {"temperature": 0, "num_predict": 60}},
        says="tool_calls",
    ),
    *both_ways(
        "tool call",
        "/v1/chat/completions",
        _TOOL_CALL
        | {"max_tokens": 60, "response_format": {"type": "json_schema", "json_schema": {"schema": CALL}}},
        says="tool_calls",
    ),
    *both_ways("thinking", "/api/chat", _THINKER | {"think": True}, says='"thinking"'),
    *both_ways(
        "thinking", "/v1/chat/completions", _THINKER | {"reasoning_effort": "low"}, says='"reasoning"'
    ),
    *both_ways(
        "thinking", "/v1/messages", _THINKER | {"thinking": {"type": "enabled"}}, says='"type":"thinking"'
    ),
    *both_ways("thinking", "/v1/responses", _THINKER | {"reasoning": {"effort": "low"}}, says="summary_text"),
]

READING = [
    spliced("the last spelling of a key wins", "/api/chat", '"model":"absent","Model":"smol"'),
    spliced("the last spelling of a key wins", "/v1/chat/completions", '"MODEL":"absent"', 404, "absent"),
    spliced("a later null changes nothing", "/api/chat", '"model":null'),
    spliced("keys fold as in Unicode", "/api/chat", '"\u017ftream":false'),
    spliced("two options are merged", "/api/chat", '"options":{"seed":1}', says='"eval_count":3'),
    spliced("an unknown key", "/api/chat", '"colour":"red"'),
    spliced("half a surrogate pair", "/api/generate", r'"prompt":"Name a cow \ud83d"'),
    case("bytes after the object", "/api/embed", json.dumps(EMBED).encode() + b" and more"),
    case("name is not model", "/api/generate", {"name": "smol"}, 404),
    case("as a form", "/api/embed", EMBED, headers={"Content-Type": "application/x-www-form-urlencoded"}),
    case("a junk key", "/api/embed", EMBED, headers={"Authorization": "Bearer junk"}),
    packed("zstd", "/v1/chat/completions"),
    packed("zstd", "/v1/responses", differs=INCOMPLETE),
    packed("zstd", "/api/embed", 400, differs=Differs("encodings", _EMBEDDED)),
    packed("gzip", "/api/embed", 400, differs=Differs("encodings", _EMBEDDED)),
    packed("br", "/api/embed", differs=Differs("encodings", ollama_error(415), "gzip or zstd")),
    case(
        "a byte-order mark",
        "/api/embed",
        json.dumps(EMBED).encode("utf-8-sig"),
        400,
        differs=Differs("bom", _EMBEDDED),
    ),
    spliced(
        "deep nesting",
        "/api/embed",
        f'"extra":{"[" * 300}{"]" * 300}',
        differs=Differs("limits", ollama_error(400), "256 levels"),
    ),
]

_NO_MODEL_IS_404 = ("/api/generate", "/api/embed", "/v1/completions", "/v1/embeddings")
_MISTAKE = Differs("client-mistake", ollama_error(400))
_ANTHROPIC_400 = Seen(
    400,
    V1_JSON,
    {
        "type": "error",
        "error": {"type": "invalid_request_error", "message": "string"},
        "request_id": "string",
    },
)

ERRORS = [
    *(case("no body", path, None, 400, differs=unread(path)) for path in VALID),
    *(case("bad JSON", path, b'{"model":', 400, differs=unread(path)) for path in VALID),
    *(case("a list", path, [], 400, differs=unread(path)) for path in VALID),
    *(case("", f"GET {path}", None, 405) for path in VALID),
    *(changed("a number for model", path, {"model": 7}, 400, differs=unread(path)) for path in VALID),
    *(
        without("model", path, 404 if path in _NO_MODEL_IS_404 else 400)
        for path in VALID
        if path != "/v1/messages"
    ),
    without("model", "/v1/messages", 400, "model is required", differs=labelled(V1_JSON)),
    *(changed("malformed name", path, {"model": "smol:"}, 400) for path in VALID),
    *(changed("unknown model", path, {"model": "absent"}, 404, "not found") for path in EMBEDDING),
    *(
        row
        for path in GENERATING
        for row in both_ways("unknown model", path, {"model": "absent"}, 404, "model 'absent' not found")
    ),
    *(
        row
        for path in GENERATING
        for row in both_ways("an embedder", path, {"model": "minilm"}, 400, "does not support")
    ),
    *(
        changed("a text for stream", path, {"stream": "yes"}, 400, differs=unread(path))
        for path in GENERATING
    ),
    changed(
        "a cloud model",
        "/api/chat",
        {"model": "smol:cloud"},
        403,
        differs=Differs("no-cloud", ollama_error(404), "not found"),
    ),
    changed("another host's model", "/api/chat", {"model": "example.test/library/smol"}, 404),
    *both_ways("cannot think", "/api/chat", {"think": True}, 400, "does not support thinking"),
    changed("cannot think", "/v1/chat/completions", {"reasoning_effort": "low"}, 400, "support thinking"),
    *both_ways("has no tools", "/api/chat", {"tools": TOOLS}, 400, "does not support tools"),
    changed("has no tools", "/v1/chat/completions", {"tools": TOOLS}, 400, "does not support tools"),
    changed("a text for messages", "/api/chat", {"messages": "Hello"}, 400),
    changed("keep_alive with no unit", "/api/chat", {"keep_alive": "-1"}, 400),
    changed("a bad format", "/api/chat", {"format": "yaml"}, 500, "invalid format", differs=_MISTAKE),
    changed(
        "a bad option",
        "/api/chat",
        {"options": {"temperature": "hot"}},
        500,
        "must be of type",
        differs=_MISTAKE,
    ),
    changed("too long", "/api/embed", {"input": LONG_TEXT, "truncate": False}, 400, "context length"),
    changed("too long", "/api/embeddings", {"prompt": LONG_TEXT}, 500, "context length", differs=_MISTAKE),
    changed(
        "a huge number",
        "/v1/messages",
        {"top_p": 1e99},
        500,
        "unsupported value",
        differs=Differs("client-mistake", _ANTHROPIC_400),
    ),
    changed("tokens", "/v1/embeddings", {"input": [[1, 2]]}, 400),
    changed("a list of prompts", "/v1/completions", {"prompt": ["a", "b"]}, 400, differs=labelled(V1_JSON)),
    without("messages", "/v1/chat/completions", 400, "too short", differs=labelled(V1_JSON)),
    without("messages", "/v1/messages", 400, "messages is required", differs=labelled(V1_JSON)),
    without("max_tokens", "/v1/messages", 400, "max_tokens is required", differs=labelled(V1_JSON)),
    without("input", "/v1/embeddings", 400, "invalid input", differs=labelled(V1_JSON)),
    case(
        "",
        "/v1/messages/count_tokens",
        V1_CHAT,
        404,
        differs=Differs("count-tokens", Seen(200, V1_JSON, {"input_tokens": "number"})),
    ),
]


def ending_in(frame, before=lambda ollamas: ollamas):
    def corrals(ollamas):
        return ollamas._replace(body=[*before(ollamas).body, frame])

    return Differs("cut-stream", corrals, "repeating")


# Each digit is a token, and Ollama gives up without a word when one has come 30 times over.
_STUTTER = {"const": "1" * 40}
_V1_ERROR = {"error": {"message": "string", "type": "api_error", "param": "null", "code": "null"}}

CUT = [
    changed(
        "the server gives up",
        "/api/chat",
        {"format": _STUTTER, "options": {"temperature": 0}},
        differs=ending_in({"error": "string"}),
    ),
    changed(
        "the server gives up",
        "/v1/chat/completions",
        {
            "stream": True,
            "max_tokens": 60,
            "response_format": {"type": "json_schema", "json_schema": {"schema": _STUTTER}},
        },
        differs=ending_in({"data": _V1_ERROR}, ROLE_ONCE.corral),
    ),
]

# Ollama lets any chat model answer. This one stops after three tokens.
# No lab model can hear, but Ollama lets one claim to.
_HEARING = {"from": "smol", "parameters": OPTIONS, "info": {"capabilities": ["completion", "audio"]}}
_TERSE = (Request("/api/create", {"model": "terse", "stream": False} | _HEARING),)
_DEAF = (Request("/api/create", {"model": "deaf", "from": "smol", "parameters": OPTIONS, "stream": False}),)
_V1_ERROR = {"error": {"message": "string", "type": "invalid_request_error", "param": "null", "code": "null"}}

AUDIO = [
    upload(
        "as JSON",
        {"model": "terse"},
        200,
        after=_TERSE,
        differs=Differs("transcript-label", Seen(200, V1_JSON, {"text": "string"})),
    ),
    upload(
        "as text",
        {"model": "terse", "response_format": "text"},
        200,
        after=_TERSE,
        differs=Differs("transcript-label", lambda ollamas: ollamas._replace(content_type="text/plain")),
    ),
    upload(
        "a model that cannot hear",
        {"model": "deaf"},
        200,
        after=_DEAF,
        differs=Differs("no-audio", Seen(400, V1_JSON, _V1_ERROR), "does not support audio"),
    ),
    upload("unknown model", {"model": "absent"}, 404, "not found"),
    upload("no model", {"language": "en"}, 400, "model is required", differs=labelled(V1_JSON)),
    upload("no file", {"model": "smol"}, 400, "file", sound=None, differs=labelled(V1_JSON)),
    upload(
        "an empty file", {"model": "terse"}, 400, "empty", sound=b"", after=_TERSE, differs=labelled(V1_JSON)
    ),
    case(
        "not a form",
        "/v1/audio/transcriptions",
        {"model": "smol"},
        400,
        "multipart",
        differs=labelled(V1_JSON),
    ),
    case("", "GET /v1/audio/transcriptions", None, 405),
]

_NO_ROUTE = Differs(
    "no-route", Seen(501, V1_JSON, {"error": _V1_ERROR["error"] | {"type": "api_error"}}), "does not serve"
)
_NO_IMAGE = Differs("no-image", Seen(400, V1_JSON, _V1_ERROR), "does not support image")
# The lab has no model that can draw, and its Ollama has none of the newer routes.
OPTIONAL = [
    *(
        case("", path, {"model": "smol", "input": PROMPT}, 404, differs=_NO_ROUTE)
        for path in ("/v1/systemone", "/v1/responses/compact", "/v1/audio/speech")
    ),
    upload("", {"model": "terse"}, 404, path="/v1/audio/translations", after=_TERSE, differs=_NO_ROUTE),
    *(
        row
        for path in ("/v1/images/generations", "/v1/images/edits")
        for body in [{"prompt": PROMPT, "image": "data:image/png;base64,AAAA"}]
        for row in (
            case("a model that cannot draw", path, body | {"model": "deaf"}, after=_DEAF, differs=_NO_IMAGE),
            case("unknown model", path, body | {"model": "absent"}, 404, "not found"),
        )
    ),
]

# Last, since each unload costs the next case a load.
LOADING = [
    case("load", "/api/generate", {"model": "smol"}, says='"load"'),
    case("load", "/api/chat", {"model": "smol", "messages": []}, says='"load"'),
    case("load", "/api/embed", {"model": "minilm"}),
    case("load", "/api/embeddings", {"model": "minilm"}),
    case("unload", "/api/generate", {"model": "smol", "keep_alive": "0s"}, says='"unload"'),
    case("unload", "/api/chat", {"model": "smol-q8", "keep_alive": 0}, says='"unload"'),
    case("unload an embedder", "/api/generate", {"model": "minilm", "keep_alive": 0}, says='"unload"'),
    case("unload an unknown model", "/api/generate", {"model": "absent", "keep_alive": 0}, 404),
]

CASES = [*ANSWERS, *READING, *ERRORS, *CUT, *AUDIO, *OPTIONAL, *LOADING]
