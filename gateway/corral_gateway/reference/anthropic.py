"""The routes in Anthropic's dialect."""

from corral_gateway.reference.entry import (
    EVENTS,
    EXAMPLE_MODEL,
    JSON,
    MESSAGES,
    MODEL,
    MODEL_ERRORS,
    NO_CONFIG,
    NO_MODEL,
    STREAM,
    Entry,
)
from corral_gateway.reference.json_schema import (
    any_of,
    array,
    choice,
    event,
    integer,
    mapping,
    named,
    nullable,
    number,
    record,
    text,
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
        input=nullable(mapping("The tool's arguments.")),
        tool_use_id=text("The call that a result answers."),
    ),
)
_CONTENT = any_of(text(), array(_BLOCK))
_ASKED = {
    "model": MODEL,
    "messages": array(record({"role": choice("user", "assistant"), "content": _CONTENT}), minItems=1),
}
_SETTING = {
    "system": _CONTENT,
    "tools": array(record({"name": text()}, description=text(), input_schema=mapping())),
}
_MESSAGE = named(
    "AnthropicMessage",
    record(
        {
            "id": text(),
            "type": choice("message"),
            "role": choice("assistant"),
            "model": text(),
            "content": nullable(array(_BLOCK)),
            "usage": record({"input_tokens": integer(), "output_tokens": integer()}),
        },
        stop_reason=nullable(text()),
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
    delta=record(text=text(), thinking=text(), partial_json=text(), stop_reason=nullable(text())),
)

ENTRIES = (
    Entry(
        "POST",
        "/v1/messages",
        "Answer a conversation",
        body=record(
            _ASKED | {"max_tokens": integer("The most tokens to write.", minimum=1)},
            **_SETTING,
            stream=STREAM,
            temperature=number(),
            top_p=number(),
            top_k=integer(),
            stop_sequences=array(text()),
            thinking=record({"type": choice("enabled", "adaptive", "disabled")}),
            output_config=record(
                effort=text("Such as `low` or `high`."),
                format=record({"type": choice("json_schema"), "schema": mapping()}),
            ),
        ),
        example={"model": EXAMPLE_MODEL, "messages": MESSAGES, "max_tokens": 32},
        replies={JSON: _MESSAGE, EVENTS: any_of(event(_EVENT), event(ERROR, "error"))},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/messages/count_tokens",
        "Estimate a prompt's tokens",
        "The gateway estimates from the text's length, and runs no model.",
        body=record(_ASKED, **_SETTING),
        example={"model": EXAMPLE_MODEL, "messages": MESSAGES},
        replies={JSON: record({"input_tokens": integer()})},
        errors=NO_MODEL | NO_CONFIG,
    ),
)
