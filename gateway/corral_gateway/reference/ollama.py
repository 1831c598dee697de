"""Ollama's routes that run a model."""

from corral_gateway.reference.entry import (
    EXAMPLE_EMBEDDER,
    EXAMPLE_MODEL,
    JSON,
    LINES,
    MESSAGES,
    MODEL,
    MODEL_ERRORS,
    QUESTION,
    STREAM_BY_DEFAULT,
    Entry,
)
from corral_gateway.reference.json_schema import (
    any_of,
    array,
    boolean,
    choice,
    described,
    integer,
    mapping,
    named,
    nullable,
    number,
    record,
    text,
)

ERROR = named("OllamaError", record({"error": text("The cause.")}))

OPTIONS = named(
    "ModelOptions",
    described(
        record(
            temperature=number("Higher values give more varied text."),
            top_p=number(),
            top_k=integer(),
            min_p=number(),
            repeat_penalty=number(),
            seed=integer(),
            stop=array(text(), "Texts that end the answer."),
            num_predict=integer("The most tokens to write; -1 for no limit."),
            num_ctx=integer("The context length. Another value than the loaded one reloads the model."),
        ),
        "Any of Ollama's options. Those that a route fixes win.",
    ),
)
TOOL = named(
    "Tool",
    record(
        {
            "type": choice("function"),
            "function": record(
                {"name": text()}, description=text(), parameters=mapping("A JSON Schema of the arguments.")
            ),
        }
    ),
)
_IMAGES = array(text(contentEncoding="base64"), "Images, in base64.")
_CALL = record(
    {"function": record({"name": text()}, arguments=nullable(mapping()), index=integer())}, id=text()
)
MESSAGE = named(
    "OllamaMessage",
    record(
        {"role": text("`system`, `user`, `assistant` or `tool`.")},
        content=text(),
        thinking=text("The model's reasoning."),
        images=_IMAGES,
        tool_calls=array(_CALL),
        tool_name=text("The tool that a `tool` message comes from."),
    ),
)
_RUNNING = {
    "options": OPTIONS,
    "keep_alive": described(
        any_of(text(), number()), "How long the model stays loaded: seconds, or a text such as `5m`."
    ),
}
_WRITING = _RUNNING | {
    "stream": STREAM_BY_DEFAULT,
    "format": described(any_of(choice("json"), mapping()), "Answer in JSON, or to this JSON Schema."),
    "think": described(
        any_of(boolean(), text()), "For models that can reason: on, off, or a level such as `low` or `high`."
    ),
    "logprobs": boolean("Report each token's log probability."),
    "top_logprobs": integer("How many other tokens to report with each.", minimum=0, maximum=20),
}
_READ = {
    "total_duration": integer("In nanoseconds, like the other durations."),
    "load_duration": integer(),
    "prompt_eval_count": integer("Tokens read."),
}
_HEAD = {"model": text(), "created_at": text(), "done": boolean("True on a stream's last line.")}
_TAIL = {
    "done_reason": text("Such as `stop`, `length`, `load` or `unload`."),
    **_READ,
    "prompt_eval_duration": integer(),
    "eval_count": integer("Tokens written."),
    "eval_duration": integer(),
    "logprobs": array(mapping()),
}
_DRAWN = {
    "completed": integer("The steps done, while a model draws."),
    "total": integer(),
    "image": text("What it drew, in base64."),
}
_CHATTED = named("OllamaChatReply", record(_HEAD | {"message": MESSAGE}, **_TAIL))
_GENERATED = named(
    "OllamaGenerateReply",
    record(_HEAD | {"response": text()}, thinking=text(), context=array(integer()), **_DRAWN, **_TAIL),
)

ENTRIES = (
    Entry(
        "POST",
        "/api/chat",
        "Answer a conversation",
        "With no messages it loads the model, or unloads it if `keep_alive` is 0.",
        body=record({"model": MODEL}, messages=array(MESSAGE), tools=array(TOOL), **_WRITING),
        example={"model": EXAMPLE_MODEL, "messages": MESSAGES, "stream": False},
        replies={JSON: _CHATTED, LINES: any_of(_CHATTED, ERROR)},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/api/generate",
        "Answer a prompt",
        "With no prompt it loads the model, or unloads it if `keep_alive` is 0.",
        body=record(
            {"model": MODEL},
            prompt=text(),
            system=text("Replaces the model's system prompt."),
            suffix=text("The text after the gap, for models that fill one."),
            images=_IMAGES,
            raw=boolean("Use the prompt without the model's template."),
            width=integer("Of the image, for models that draw."),
            height=integer(),
            steps=integer("How many steps the drawing takes."),
            **_WRITING,
        ),
        example={"model": EXAMPLE_MODEL, "prompt": QUESTION, "stream": False},
        replies={JSON: _GENERATED, LINES: any_of(_GENERATED, ERROR)},
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/api/embed",
        "Embed texts",
        body=record(
            {"model": MODEL},
            input=any_of(text(), array(text())),
            truncate=boolean("Cut a text that is longer than the context, or else refuse it.", default=True),
            dimensions=integer("Shorten each vector to this length.", minimum=1),
            **_RUNNING,
        ),
        example={"model": EXAMPLE_EMBEDDER, "input": [QUESTION]},
        replies={
            JSON: record({"model": text(), "embeddings": array(array(number()), "One per text.")}, **_READ)
        },
        errors=MODEL_ERRORS,
    ),
    Entry(
        "POST",
        "/api/embeddings",
        "Embed one text",
        "The older form of `/api/embed`.",
        body=record({"model": MODEL}, prompt=text(), **_RUNNING),
        example={"model": EXAMPLE_EMBEDDER, "prompt": QUESTION},
        replies={JSON: record({"embedding": array(number())})},
        errors=MODEL_ERRORS,
    ),
)
