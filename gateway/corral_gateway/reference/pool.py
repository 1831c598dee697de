"""The routes that tell what the pool has, and those that change it."""

from corral_gateway.reference.entry import (
    EXAMPLE_MODEL,
    FILE,
    JSON,
    LINES,
    MODEL,
    NO_MODEL,
    STREAM_BY_DEFAULT,
    Entry,
    Parameter,
)
from corral_gateway.reference.json_schema import (
    any_of,
    array,
    boolean,
    integer,
    mapping,
    named,
    nullable,
    record,
    text,
)
from corral_gateway.reference.ollama import ERROR, MESSAGE, OPTIONS

_DETAILS = named(
    "ModelDetails",
    record(
        format=text(),
        family=text(),
        families=nullable(array(text())),
        parameter_size=text(),
        quantization_level=text(),
    ),
)
_NAMES = {"name": text(), "model": text("The same as `name`.")}
_STORED = {"size": integer("In bytes."), "digest": text(), "details": _DETAILS}
_LOADED = record(_NAMES, **_STORED, size_vram=integer(), context_length=integer(), expires_at=text())

DISCOVERY = (
    Entry(
        "GET",
        "/api/tags",
        "List models",
        "Each model and route that the key may use, once, newest first.",
        replies={JSON: record({"models": array(record(_NAMES, modified_at=text(), **_STORED))})},
        also_head=True,
    ),
    Entry("GET", "/api/ps", "List loaded models", replies={JSON: record({"models": array(_LOADED)})}),
    Entry(
        "POST",
        "/api/show",
        "Describe a model",
        body=record({"model": MODEL}, verbose=boolean("Include the long lists, such as the vocabulary.")),
        example={"model": EXAMPLE_MODEL},
        replies={
            JSON: record(
                capabilities=array(text(), "Such as `completion`, `tools` or `embedding`."),
                details=_DETAILS,
                model_info=nullable(mapping("The metadata of the weights.")),
                template=text(),
                parameters=text(),
                modelfile=text(),
                modified_at=text(),
            )
        },
        errors=NO_MODEL | {503: "The server that has the model did not answer."},
    ),
    Entry(
        "GET",
        "/api/version",
        "Get Ollama's version",
        "The lowest version in the pool, unless `--ollama-version` sets one.",
        replies={JSON: record({"version": text()})},
        also_head=True,
    ),
    Entry(
        "GET",
        "/",
        "Check that the gateway answers",
        replies={"text/plain": text(enum=["Ollama is running"])},
        also_head=True,
    ),
    Entry("GET", "/api/", "Read this reference", replies={"text/html": text()}),
    Entry("GET", "/api/openapi.yaml", "Get this reference as OpenAPI", replies={"application/yaml": {}}),
)

_PROGRESS = named(
    "Progress",
    record(
        {"status": text("The step. The last is `success`.")},
        digest=text("The layer that is being fetched."),
        total=integer("Its size in bytes."),
        completed=integer("The mean of what the servers have of it."),
    ),
)
_PROGRESSES = {JSON: _PROGRESS, LINES: any_of(_PROGRESS, ERROR)}
_NOT_ADMIN = {403: "The key is not an admin key, or may not use this name."}
_CHANGE_ERRORS = {
    **_NOT_ADMIN,
    **NO_MODEL,
    500: "Every server failed with this status, as Ollama does when a registry lacks the model.",
    502: "The change failed on some servers. The message names them.",
    503: "The servers are down.",
    504: "The servers took too long.",
}
_CLASH = {409: "A server would keep another model under the new name."}
_NAME = text(minLength=1)
_SHA256 = text(pattern="^sha256[:-][0-9a-fA-F]{64}$")
_DIGEST = (Parameter("digest", _SHA256, "sha256:$(sha256sum model.gguf | cut -c -64)"),)
_FILES = {"type": "object", "additionalProperties": _SHA256}
_BLOB_ERRORS = {
    400: "The digest is malformed, or the pool has no Ollama server.",
    403: "The key is not an admin key.",
    500: "Every server failed with this status, as Ollama does when its disk is full.",
    502: "Some servers failed.",
    503: "The servers are down.",
    504: "The servers have stalled.",
}

MANAGEMENT = (
    Entry(
        "POST",
        "/api/pull",
        "Pull a model",
        "Onto every Ollama server that could serve it. For a route, each backend's model goes to the servers "
        "that the backend selects and that lack it. With no admin key, it succeeds at once "
        "if the caller may use the name and the pool serves it.",
        body=record(
            {"model": text("Its name in a registry.", minLength=1)},
            insecure=boolean("Allow a registry without TLS."),
            stream=STREAM_BY_DEFAULT,
        ),
        example={"model": EXAMPLE_MODEL, "stream": False},
        replies=_PROGRESSES,
        errors=_CHANGE_ERRORS,
    ),
    Entry(
        "POST",
        "/api/create",
        "Create a model",
        "With `from`, on every server that has that base. If none has, they pull it. With `files`, on every "
        "server that takes uploads and could serve the model.",
        body=record(
            {"model": text("The new name.", minLength=1)},
            **{"from": text("The base. This or `files` is needed.")},
            files=_FILES | {"description": "The digests of uploaded weights, by file name."},
            adapters=_FILES | {"description": "The same for a LoRA adapter."},
            system=text(),
            template=text(),
            parameters=OPTIONS,
            messages=array(MESSAGE),
            stream=STREAM_BY_DEFAULT,
        ),
        example={"model": "brief", "from": EXAMPLE_MODEL, "system": "Be brief.", "stream": False},
        replies=_PROGRESSES,
        errors=_CHANGE_ERRORS | _CLASH,
    ),
    Entry(
        "POST",
        "/api/copy",
        "Copy a model",
        "On every server that has it.",
        body=record({"source": _NAME, "destination": _NAME}),
        example={"source": EXAMPLE_MODEL, "destination": "spare"},
        errors=_CHANGE_ERRORS | _CLASH,
    ),
    Entry(
        "DELETE",
        "/api/delete",
        "Delete a model",
        "From every server that has it, unless a route uses it.",
        body=record({"model": _NAME}),
        example={"model": "spare"},
        errors=_CHANGE_ERRORS
        | {
            403: "The key is not an admin key, or `--allow-delete` is not set.",
            409: "A route uses the model. The message names it.",
        },
    ),
    Entry(
        "POST",
        "/api/push",
        "Push a model (refused)",
        "Each server signs with its own key, so push from one of them.",
        status=None,
        errors=_NOT_ADMIN | {501: "The gateway does not push."},
    ),
    Entry(
        "POST",
        "/api/blobs/{digest}",
        "Upload a file",
        "For `/api/create`. It may be of any size, and is streamed to the servers that are up and lack it. "
        "`HEAD` gives 404 while there is such a server, and otherwise 200.",
        parameters=_DIGEST,
        body=text("The file.", format="binary"),
        body_type=FILE,
        example={"file": "model.gguf"},
        status=201,
        other_successes={200: "Every server that is up has the file already."},
        errors=_BLOB_ERRORS
        | {
            400: "The digest is malformed or not the file's, the file stopped arriving, or the pool has no "
            "Ollama server.",
            415: "The file has a `Content-Encoding`.",
        },
    ),
    Entry(
        "HEAD",
        "/api/blobs/{digest}",
        "Check for a file",
        "Succeeds if an upload would have nowhere to go, as every server that is up has the file.",
        parameters=_DIGEST,
        errors=_BLOB_ERRORS | {404: "Some server lacks the file."},
    ),
)
