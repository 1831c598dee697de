"""The routes in OpenAI's dialect."""

from corral_gateway.reference.entry import (
    EVENTS,
    EXAMPLE_EMBEDDER,
    EXAMPLE_MODEL,
    FORM,
    JSON,
    MESSAGES,
    MODEL,
    MODEL_ERRORS,
    NO_CONFIG,
    NO_MODEL,
    QUESTION,
    RECORDING,
    RELAYED_EVENT,
    STREAM,
    Entry,
    Parameter,
)
from corral_gateway.reference.json_schema import (
    Schema,
    any_of,
    array,
    boolean,
    choice,
    described,
    event,
    integer,
    mapping,
    named,
    nullable,
    number,
    record,
    text,
)
from corral_gateway.reference.ollama import TOOL

ERROR = named(
    "OpenAIError",
    record(
        {
            "error": record(
                {"message": text("The cause."), "type": text("Such as `invalid_request_error`.")},
                param=nullable(text()),
                code={"type": ["string", "integer", "null"]},
            )
        }
    ),
)

_PART = record(
    {"type": text("Such as `text` or `image_url`.")}, text=text(), image_url=any_of(text(), mapping())
)
_CALL = record(id=text(), type=text(), function=record(name=text(), arguments=text("JSON, as a text.")))
_MESSAGE = named(
    "OpenAIMessage",
    record(
        role=text("`system`, `user`, `assistant` or `tool`."),
        content=any_of(nullable(text()), array(_PART)),
        reasoning=text("The model's reasoning."),
        tool_calls=array(_CALL),
        tool_call_id=text("The call that a `tool` message answers."),
    ),
)
_USAGE = named(
    "OpenAIUsage",
    record({"prompt_tokens": integer(), "total_tokens": integer()}, completion_tokens=integer()),
)
_SAMPLING = {"stream": STREAM, "temperature": number(), "top_p": number()}
_COMPLETING = _SAMPLING | {
    "max_tokens": integer("The most tokens to write.", minimum=1),
    "stop": described(any_of(text(), array(text())), "Texts that end the answer."),
    "seed": integer(),
    "frequency_penalty": number(),
    "presence_penalty": number(),
    "stream_options": record(include_usage=boolean("End the stream with a chunk that has `usage`.")),
}


def _completion(name: str, content: dict[str, Schema]) -> Schema:
    one = record({"index": integer()} | content, finish_reason=nullable(text()))
    head = {"id": text(), "object": text(), "created": integer(), "model": text(), "choices": array(one)}
    return named(name, record(head, usage=any_of(_USAGE, {"type": "null"})))


def _chunks(chunk: Schema) -> Schema:
    return any_of(event(any_of(chunk, ERROR)), record({"data": choice("[DONE]")}))


_COMPLETION = _completion("Completion", {"text": text()})
_ITEM = record(
    type=text("Such as `message`, `reasoning`, `function_call` or `function_call_output`."),
    role=text(),
    content=any_of(text(), array(record({"type": text()}, text=text()))),
    call_id=text(),
    name=text(),
    arguments=text(),
)
_RESPONSE = named(
    "Response",
    record(
        {
            "id": text(),
            "object": choice("response"),
            "status": text("`incomplete` if the token limit or the context ended the answer."),
            "model": text(),
            "output": array(_ITEM),
        },
        usage=nullable(record(input_tokens=integer(), output_tokens=integer(), total_tokens=integer())),
    ),
)
_RESPONSE_EVENT = record(
    {"type": text("The event's name. The last is `response.completed`, `response.incomplete` or `error`.")},
    delta=text("More text, in `response.output_text.delta`."),
    response=_RESPONSE,
)
_VECTOR = record(
    {"object": choice("embedding"), "index": integer(), "embedding": any_of(array(number()), text())}
)
_LISTED = named(
    "OpenAIModel", record({"id": text(), "object": choice("model"), "created": integer(), "owned_by": text()})
)

ENTRIES = (
    Entry(
        "POST",
        "/v1/chat/completions",
        "Answer a conversation",
        body=record(
            {"model": MODEL, "messages": array(_MESSAGE, minItems=1)},
            **_COMPLETING,
            tools=array(TOOL),
            response_format=record(
                {"type": choice("text", "json_object", "json_schema")}, json_schema=record(schema=mapping())
            ),
            max_completion_tokens=integer("The newer name of `max_tokens`.", minimum=1),
            reasoning_effort=text("Such as `none`, `low` or `high`."),
        ),
        example={"model": EXAMPLE_MODEL, "messages": MESSAGES},
        replies={
            JSON: _completion("ChatCompletion", {"message": _MESSAGE}),
            EVENTS: _chunks(_completion("ChatCompletionChunk", {"delta": _MESSAGE})),
        },
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/completions",
        "Answer a prompt",
        body=record({"model": MODEL, "prompt": text()}, suffix=text(), **_COMPLETING),
        example={"model": EXAMPLE_MODEL, "prompt": QUESTION},
        replies={JSON: _COMPLETION, EVENTS: _chunks(_COMPLETION)},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/responses",
        "Make a response",
        "Ollama keeps no responses, so send the whole conversation each time.",
        body=record(
            {"model": MODEL, "input": any_of(text(), array(_ITEM))},
            instructions=text("The system prompt."),
            max_output_tokens=integer(minimum=1),
            tools=array(record({"type": choice("function"), "name": text()}, parameters=mapping())),
            **_SAMPLING,
        ),
        example={"model": EXAMPLE_MODEL, "input": QUESTION},
        replies={JSON: _RESPONSE, EVENTS: event(_RESPONSE_EVENT)},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/embeddings",
        "Embed texts",
        body=record(
            {"model": MODEL, "input": any_of(text(), array(text(), minItems=1))},
            dimensions=integer("Shorten each vector to this length.", minimum=1),
            encoding_format=choice("float", "base64"),
        ),
        example={"model": EXAMPLE_EMBEDDER, "input": [QUESTION]},
        replies={
            JSON: record(
                {"object": choice("list"), "data": nullable(array(_VECTOR)), "model": text()}, usage=_USAGE
            )
        },
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/audio/transcriptions",
        "Write down speech",
        "The model must be one that can hear.",
        body=record(
            RECORDING,
            language=text(),
            prompt=text("Words that the recording may hold."),
            response_format=choice("json", "text"),
            stream=boolean("For OpenAI-style servers that can stream a transcript."),
        ),
        body_type=FORM,
        example={"model": "gemma4", "file": "@speech.wav"},
        replies={
            JSON: record({"text": text()}),
            "text/plain": text(),
            EVENTS: RELAYED_EVENT,
        },
        errors=MODEL_ERRORS,
    ),
    Entry(
        "GET",
        "/v1/models",
        "List models",
        replies={JSON: record({"object": choice("list"), "data": array(_LISTED)})},
    ),
    Entry(
        "GET",
        "/v1/models/{model}",
        "Look up a model",
        parameters=(Parameter("model", MODEL, EXAMPLE_MODEL),),
        replies={JSON: _LISTED},
        errors=NO_MODEL | NO_CONFIG | {400: "The name is malformed."},
    ),
)
