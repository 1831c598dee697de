"""The routes in Anthropic's dialect."""

from corral_gateway.reference.entry import (
    EVENTS,
    EXAMPLE_MODEL,
    JSON,
    MESSAGES,
    MODEL,
    MODEL_ERRORS,
    NO_MODEL,
    STREAM,
    Entry,
)
from corral_gateway.reference.shapes import (
    choice,
    either,
    event,
    many,
    mapping,
    named,
    number,
    or_null,
    record,
    text,
    whole,
)

ERROR = named(
    "AnthropicError",
    record(
        {"type": choice("error"), "error": record({"type": text(), "message": text("The cause.")})},
        request_id=text(),
    ),
)

_BLOCK = named(
    "ContentBlock",
    record(
        {"type": text("Such as `text`, `image`, `thinking`, `tool_use` or `tool_result`.")},
        text=text(),
        thinking=text(),
        id=text("Of a tool call."),
        name=text("Of the tool."),
        input=or_null(mapping("The tool's arguments.")),
        tool_use_id=text("The call that a result answers."),
    ),
)
_CONTENT = either(text(), many(_BLOCK))
_ASKED = {
    "model": MODEL,
    "messages": many(record({"role": choice("user", "assistant"), "content": _CONTENT}), minItems=1),
}
_SETTING = {
    "system": _CONTENT,
    "tools": many(record({"name": text()}, description=text(), input_schema=mapping())),
}
_MESSAGE = named(
    "AnthropicMessage",
    record(
        {
            "id": text(),
            "type": choice("message"),
            "role": choice("assistant"),
            "model": text(),
            "content": or_null(many(_BLOCK)),
            "usage": record({"input_tokens": whole(), "output_tokens": whole()}),
        },
        stop_reason=or_null(text()),
    ),
)
_EVENT = record(
    {
        "type": text(
            "The event's name: `message_start`, then such as `content_block_delta`, then `message_stop`."
        )
    },
    message=_MESSAGE,
    content_block=_BLOCK,
    delta=record(text=text(), thinking=text(), partial_json=text(), stop_reason=or_null(text())),
)

ENTRIES = (
    Entry(
        "POST",
        "/v1/messages",
        "Answer a conversation",
        body=record(
            _ASKED | {"max_tokens": whole("The most tokens to write.", minimum=1)},
            **_SETTING,
            stream=STREAM,
            temperature=number(),
            top_p=number(),
            top_k=whole(),
            stop_sequences=many(text()),
            thinking=record({"type": choice("enabled", "disabled")}),
        ),
        example={"model": EXAMPLE_MODEL, "messages": MESSAGES, "max_tokens": 32},
        replies={JSON: _MESSAGE, EVENTS: either(event(_EVENT), event(ERROR, "error"))},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/messages/count_tokens",
        "Estimate a prompt's tokens",
        "The gateway estimates from the text's length, and runs no model.",
        body=record(_ASKED, **_SETTING),
        example={"model": EXAMPLE_MODEL, "messages": MESSAGES},
        replies={JSON: record({"input_tokens": whole()})},
        errors=NO_MODEL | {503: "The gateway has no config yet."},
    ),
)
