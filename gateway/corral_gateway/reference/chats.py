"""Corral's own routes. Their schemas come from the models that read and write them."""

from corral_gateway.api.sessions import schemas
from corral_gateway.reference.entry import EVENTS, JSON, MODEL_ERRORS, QUESTION, Entry, Parameter
from corral_gateway.reference.json_schema import Schema, any_of, event, integer, of_model, text
from corral_gateway.reference.openai import ERROR

_ID = (
    Parameter(
        "id",
        text("The chat's `session_id`. The example of `/v1/chat` leaves one in `$SID`.", minLength=1),
        "$SID",
    ),
)
_SESSION = {JSON: of_model(schemas.Session)}
_HEALTH = of_model(schemas.Health)

_NO_STORE = {503: "The chat store is unavailable. The message says why."}
_NO_CHAT = _NO_STORE | {404: "The caller has no such chat."}
_BUSY = {409: "The chat is in the middle of another turn."}
_RUN_ERRORS = MODEL_ERRORS | {
    400: "The request is not valid, or its input cannot fit the model's context.",
    502: "A model's server or an MCP server failed.",
    504: "A server, or the whole run, took too long.",
}
_TURN_ERRORS = (
    _RUN_ERRORS
    | _BUSY
    | {
        404: "The caller has no such chat, or no such model.",
        503: "The chat store or the model's servers are down, or the model's queue is full.",
    }
)


def _answer(result: Schema) -> dict[str, Schema]:
    events = any_of(event(of_model(schemas.Delta), "delta"), event(result, "result"), event(ERROR, "error"))
    return {JSON: result, EVENTS: events}


ENTRIES = (
    Entry(
        "POST",
        "/v1/chat",
        "Take a turn in a chat",
        "To continue a chat, send the `session_id` of its last result. "
        "The turn is stored whole before its result is sent, or not at all. "
        "`--no-sessions` removes this route and those under `/v1/sessions`.",
        body=of_model(schemas.ChatRequest, "validation"),
        example={"input": QUESTION},
        next_turn={"input": "And why is it red at dusk?"},
        replies=_answer(of_model(schemas.ChatResult)),
        errors=_TURN_ERRORS,
    ),
    Entry(
        "GET",
        "/v1/sessions",
        "List your chats",
        parameters=(
            Parameter("limit", integer(minimum=1, maximum=schemas.MAX_PAGE_SIZE, default=schemas.PAGE_SIZE)),
            Parameter("cursor", text("The `next_cursor` of the page before.")),
        ),
        replies={JSON: of_model(schemas.SessionPage)},
        errors=_NO_STORE | {400: "A parameter is not valid.", 403: "Anonymous callers cannot list chats."},
    ),
    Entry("GET", "/v1/sessions/{id}", "Read a chat", parameters=_ID, replies=_SESSION, errors=_NO_CHAT),
    Entry(
        "PATCH",
        "/v1/sessions/{id}",
        "Rename a chat",
        parameters=_ID,
        body=of_model(schemas.SessionPatch, "validation"),
        example={"title": "The sky"},
        replies=_SESSION,
        errors=_NO_CHAT,
    ),
    Entry(
        "DELETE",
        "/v1/sessions/{id}",
        "Delete a chat",
        "It answers with the chat as it was.",
        parameters=_ID,
        replies=_SESSION,
        errors=_NO_CHAT | _BUSY,
    ),
    Entry(
        "POST",
        "/v1/sessions/{id}/compact",
        "Summarise a chat's older turns",
        "The transcript stays readable. A compaction that fails changes nothing.",
        parameters=_ID,
        replies=_SESSION,
        errors=_TURN_ERRORS | {400: "The request has fields, or the chat's model can no longer chat."},
    ),
    Entry(
        "POST",
        "/v1/agent/run",
        "Run an agent once",
        "The model may call the tools of its route's MCP servers. Nothing is stored.",
        body=of_model(schemas.AgentRequest, "validation"),
        example={"input": QUESTION},
        replies=_answer(of_model(schemas.AgentResult)),
        errors=_RUN_ERRORS,
    ),
    Entry(
        "GET",
        "/v1/health",
        "Check the pool",
        replies={JSON: _HEALTH},
        errors={503: "No server is up, and no request would start one."},
        error_schemas={503: _HEALTH},
    ),
)
