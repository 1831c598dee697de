"""Reading OpenAI's requests for chat completions, completions and embeddings."""

from msgspec import Raw

from corral_gateway.errors import GatewayError
from corral_gateway.wire import openai
from corral_gateway.wire.body import NULL, Fields, get
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.translation import values
from corral_gateway.wire.translation.canonical import (
    ANY_JSON,
    NO_TEXT,
    AnswerWriter,
    Embedding,
    Generation,
    Message,
    ToolChoice,
    VectorWriter,
)
from corral_gateway.wire.translation.clients import functions
from corral_gateway.wire.translation.clients.openai_reply import (
    ChatWriter,
    CompletionWriter,
    EmbeddingsWriter,
)
from corral_gateway.wire.translation.clients.turns import whole_turns
from corral_gateway.wire.translation.values import Reader, Shape, invalid, text

_NUMBERS = (
    ("max_tokens", "num_predict", int),
    ("max_completion_tokens", "num_predict", int),
    ("seed", "seed", int),
    *((name, name, float) for name in ("temperature", "top_p", "frequency_penalty", "presence_penalty")),
)
# OpenAI's defaults, which Ollama's /v1 puts over a model's own parameters.
_CHAT_DEFAULTS = {"temperature": 1.0, "top_p": 1.0}
_COMPLETION_DEFAULTS = _CHAT_DEFAULTS | {"frequency_penalty": 0.0, "presence_penalty": 0.0}
_CONTENT = "messages.content"


class _Message(Shape, frozen=True):
    role: str = ""
    content: Raw = Raw()
    reasoning: Raw = Raw()
    reasoning_content: Raw = Raw()
    tool_calls: Raw = Raw()
    tool_call_id: str = ""
    name: str = ""


class _Media(Shape, frozen=True):
    url: Raw = Raw()
    detail: Raw = Raw()
    data: Raw = Raw()
    format: Raw = Raw()


class _Part(Shape, frozen=True):
    type: str = ""
    text: Raw = Raw()
    image_url: Raw = Raw()
    input_audio: _Media = _Media()


class _JsonSchema(Shape, frozen=True):
    name: Raw = Raw()
    strict: Raw = Raw()
    schema: Raw = Raw()


class _ResponseFormat(Shape, frozen=True):
    type: str = ""
    json_schema: _JsonSchema = _JsonSchema()


class _Reasoning(Shape, frozen=True):
    effort: str = ""


class _NamedTool(Shape, frozen=True):
    type: str = ""
    name: str = ""
    function: functions.Function = functions.Function()


_messages = Reader(list[_Message])
_parts = Reader(list[_Part])
_media = Reader(_Media)
_response_format = Reader(_ResponseFormat)
_reasoning = Reader(_Reasoning)
_named_tool = Reader(_NamedTool)


def read_chat(request: ParsedRequest) -> tuple[Generation, AnswerWriter]:
    fields, messages = request.fields, []
    for message in _messages(fields.get("messages"), "messages"):
        messages += _read_message(message)
    if not messages:
        raise GatewayError(400, "[] is too short - 'messages'")
    generation = _generation(fields, whole_turns(messages), _CHAT_DEFAULTS)
    generation.output_format, generation.top_logprobs = output_format(fields), values.top_logprobs(fields)
    if "tools" in fields:
        generation.tools, generation.tool_choice = functions.read_tools(fields), tool_choice(fields)
    if "reasoning" in fields or "reasoning_effort" in fields:
        effort = _reasoning(fields.get("reasoning"), "reasoning").effort
        generation.think = values.think_of(effort or get(fields, "reasoning_effort", str))
    return generation, ChatWriter(request.model, openai.wants_usage(request))


def read_completion(request: ParsedRequest) -> tuple[Generation, AnswerWriter]:
    fields = request.fields
    prompt = Message("user", text(fields.get("prompt"), "prompt"))
    generation = _generation(fields, [prompt], _COMPLETION_DEFAULTS)
    generation.form, generation.suffix = "prompt", text(fields.get("suffix"), "suffix")
    if get(fields, "logprobs", int) is not None:
        generation.top_logprobs = values.alternatives(fields, "logprobs")
    return generation, CompletionWriter(request.model, openai.wants_usage(request))


def read_embeddings(request: ParsedRequest) -> tuple[Embedding, VectorWriter]:
    fields = request.fields
    encoding = (get(fields, "encoding_format", str) or "float").lower()
    if encoding not in ("float", "base64"):
        raise invalid("encoding_format", 'expected "float" or "base64"')
    given = fields.get("input", NULL)
    if given == NULL or not (inputs := values.embedding_inputs(given)):
        raise GatewayError(400, "invalid input: 'input' is required, and may not be an empty list")
    writer = EmbeddingsWriter(request.model, as_base64=encoding == "base64")
    return Embedding(inputs, get(fields, "dimensions", int)), writer


def output_format(fields: Fields) -> Raw | None:
    if "response_format" not in fields:
        return None
    wanted = _response_format(fields["response_format"], "response_format")
    return format_of(wanted.type, wanted.json_schema.schema, "response_format")


def format_of(kind: str, schema: Raw, field: str) -> Raw | None:
    """The output format for one of OpenAI's names for it."""
    kind = kind.strip().lower()
    if kind == "json_schema":
        return values.json_object(schema, field)
    return ANY_JSON if kind == "json_object" else None


def tool_choice(fields: Fields) -> ToolChoice:
    """Reads the choice of chat completions, and the flatter one of the Responses API."""
    parallel = get(fields, "parallel_tool_calls", bool)
    if values.is_object(fields.get("tool_choice")):
        named = _named_tool(fields["tool_choice"], "tool_choice")
        name = named.function.name or named.name
        return ToolChoice("required" if name else "auto", name, parallel)
    mode = get(fields, "tool_choice", str)
    return ToolChoice(mode if mode in ("none", "required") else "auto", parallel=parallel)


def role_of(role: str) -> str:
    """Templates know no `developer`, and most would leave its message out."""
    role = values.repeated_name(role, "role").lower()
    return "system" if role == "developer" else role


def _generation(fields: Fields, messages: list[Message], defaults: dict[str, float]) -> Generation:
    generation = Generation(messages, values.options(fields, _NUMBERS, defaults))
    if "stop" in fields:
        generation.options |= values.stop_option(fields, "stop")
    if "_debug_render_only" in fields:
        generation.render_only = bool(get(fields, "_debug_render_only", bool))
    return generation


def _read_message(given: _Message) -> list[Message]:
    """One message for each part, which is how Ollama keeps the order of texts and images."""
    role, content = role_of(given.role), given.content
    if values.is_text(content):
        messages = [Message(role, content)]
    elif values.is_list(content):
        messages = [_read_part(role, part) for part in _parts(content, _CONTENT)]
        if role == "tool" or not messages:  # a call has one result
            texts = [message.content for message in messages if not message.media]
            media = [item for message in messages for item in message.media]
            messages = [Message(role, values.joined(texts, rb"\n\n"), media=media)]
    elif given.tool_calls and given.tool_calls != NULL:
        messages = [Message(role, text(content, _CONTENT))]
    else:
        raise invalid(_CONTENT, "invalid message content type: expected a string or a list of parts")
    if given.reasoning or given.reasoning_content or given.tool_calls or role == "tool":
        last = messages[-1]
        last.thinking = text(given.reasoning, "messages.reasoning")
        if last.thinking == NO_TEXT:
            last.thinking = text(given.reasoning_content, "messages.reasoning_content")
        last.tool_calls, last.tool_call_id = functions.read_calls(given.tool_calls), given.tool_call_id
        last.tool_name = given.name if role == "tool" else ""
    return messages


def _read_part(role: str, part: _Part) -> Message:
    if part.type == "text" and values.is_text(part.text):
        return Message(role, part.text)
    if part.type == "image_url":
        url = part.image_url if values.is_text(part.image_url) else _media(part.image_url, "image_url").url
        return Message(role, media=[values.image_in_url(url, "image_url")])
    if part.type == "input_audio" and values.is_text(part.input_audio.data):
        return Message(role, media=[part.input_audio.data])
    raise invalid(_CONTENT, "invalid message format: a part must be a text, an image_url or an input_audio")
