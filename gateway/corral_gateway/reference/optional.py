"""The routes under /v1 that only some servers have."""

from corral_gateway.reference.entry import (
    EVENTS,
    FORM,
    JSON,
    MESSAGES,
    MODEL,
    MODEL_ERRORS,
    RECORDING,
    RELAYED_EVENT,
    STREAM,
    Entry,
)
from corral_gateway.reference.json_schema import (
    Schema,
    any_of,
    array,
    choice,
    described,
    event,
    integer,
    mapping,
    named,
    record,
    text,
)

_USAGE = record(input_tokens=integer(), output_tokens=integer())
_CONTENT = any_of(text(), mapping(), array({}))
_QUESTION = record(
    {"type": text("`noul` for yes or no, `choice` or `score`."), "instructions": _CONTENT},
    criteria=described(any_of(mapping(), array(text())), "The choices, or the scores from low to high."),
)
_DRAWING = {"size": text("Such as `1024x1024`."), "seed": integer(), "stream": STREAM}
_IMAGE = record(b64_json=text("The image, in base64."), url=text())
_IMAGES = {
    JSON: named("Images", record({"created": integer(), "data": array(_IMAGE)}, usage=_USAGE)),
    EVENTS: event(record(type=text("Ends in `.completed` for a finished image."), b64_json=text())),
}


def _by_name(value: Schema) -> Schema:
    return mapping() | {"additionalProperties": value}


ENTRIES = (
    Entry(
        "POST",
        "/v1/images/generations",
        "Draw an image",
        "The model must be one that can draw.",
        body=record({"model": MODEL, "prompt": text()}, **_DRAWING),
        example={"model": "x/flux2-klein", "prompt": "A horse in a meadow"},
        replies=_IMAGES,
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/images/edits",
        "Change an image",
        "Ollama takes this JSON. A form with the file in `image`, as OpenAI takes it, is relayed too.",
        body=record(
            {"model": MODEL, "prompt": text(), "image": text("A `data:` URL in base64.")}, **_DRAWING
        ),
        example={
            "model": "x/flux2-klein",
            "prompt": "Add a fence",
            "image": "data:image/png;base64,iVBORw0K",
        },
        replies=_IMAGES,
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/audio/speech",
        "Read a text aloud",
        "The audio is passed on as it comes. If it breaks off, the connection is cut.",
        body=record(
            {"model": MODEL, "input": text()},
            voice=text(),
            instructions=text("How to speak."),
            response_format=text("Such as `mp3` or `wav`."),
            stream_format=choice("audio", "sse"),
        ),
        example={"model": "kokoro", "input": "Good morning.", "response_format": "wav"},
        replies={
            "audio/*": text(format="binary"),
            "application/octet-stream": text(format="binary"),
            EVENTS: RELAYED_EVENT,
        },
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/audio/translations",
        "Write down speech in English",
        "The model must be one that can hear.",
        body=record(
            RECORDING,
            prompt=text("Words that the text may hold."),
            response_format=choice("json", "text"),
        ),
        body_type=FORM,
        example={"model": "whisper", "file": "@speech.wav"},
        replies={JSON: record({"text": text()}), "text/plain": text()},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/responses/compact",
        "Shorten a conversation",
        "Send the reply's `output` as the `input` of the next response.",
        body=record({"model": MODEL}, input=any_of(text(), array(mapping())), instructions=text()),
        example={"model": "gpt-oss", "input": MESSAGES},
        replies={JSON: record({"object": text(), "output": array(mapping())}, id=text(), usage=_USAGE)},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/v1/systemone",
        "Decide questions about a state",
        "For models with the capability `decision`.",
        body=record(
            {"model": MODEL, "state": _CONTENT, "questions": _by_name(_QUESTION)},
            images=array(text(), "In base64."),
        ),
        example={
            "model": "clef",
            "state": "The gate is open.",
            "questions": {"escape": {"type": "noul", "instructions": "Can the horse get out?"}},
        },
        replies={
            JSON: record({"model": text(), "answers": _by_name(record({"type": text()}))}, usage=_USAGE)
        },
        errors=MODEL_ERRORS,
    ),
)
