"""Reading requests to OpenAI's Responses API."""

import msgspec
from msgspec import Raw

from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import Fields, encode, get, read_fields
from corral_gateway.wire.dialect import ParsedRequest
from corral_gateway.wire.translation import values
from corral_gateway.wire.translation.canonical import (
    NO_TEXT,
    AnswerWriter,
    Generation,
    Message,
    Text,
    Tool,
    ToolCall,
)
from corral_gateway.wire.translation.clients import functions, ollama_request, openai_request
from corral_gateway.wire.translation.clients.responses_reply import DeclaredTool, ResponseWriter
from corral_gateway.wire.translation.clients.turns import whole_turns
from corral_gateway.wire.translation.values import Reader, Shape, invalid, present, text

_NUMBERS = (
    ("max_output_tokens", "num_predict", int),
    ("temperature", "temperature", float),
    ("top_p", "top_p", float),
)
_DEFAULTS = {"temperature": 1.0}  # Ollama's /v1 leaves top_p to the model here
# A custom tool takes free text. Models know only functions, so it becomes one with a single argument.
_CUSTOM_PARAMETERS = Raw(b'{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}')
# What OpenAI's own tools did. The message that follows them holds what the model made of it.
_SERVER_ITEMS = frozenset(
    f"{tool}_call" for tool in ("web_search", "file_search", "code_interpreter", "image_generation")
)
_SUMMARY_HEADING = values.as_text("A summary of the conversation so far:")
_CONTENT = "input.content"


class _Item(Shape, frozen=True):
    type: str = ""
    id: Raw = Raw()
    status: Raw = Raw()
    role: str = ""
    content: Raw = Raw()
    call_id: str = ""
    namespace: str = ""
    name: str = ""
    arguments: Raw = Raw()
    input: Raw = Raw()
    output: Raw = Raw()
    summary: Raw = Raw()
    encrypted_content: Raw = Raw()


class _Part(Shape, frozen=True):
    type: str = ""
    text: Raw = Raw()
    refusal: Raw = Raw()
    annotations: Raw = Raw()
    logprobs: Raw = Raw()
    image_url: Raw = Raw()
    detail: Raw = Raw()


class _Grammar(Shape, frozen=True):
    type: str = ""
    syntax: str = ""
    definition: Raw = Raw()


class _Tool(Shape, frozen=True):
    type: str = ""
    name: str = ""
    description: Raw = Raw(b"null")
    strict: Raw = Raw(b"null")
    parameters: Raw = Raw(b"null")
    format: _Grammar = _Grammar()
    tools: Raw = Raw()


class _Format(Shape, frozen=True, omit_defaults=True):
    type: str = ""
    name: str = ""
    schema: Raw = Raw()
    strict: bool | None = None


class _TextSettings(Shape, frozen=True):
    format: _Format = _Format("text")


class _Reasoning(Shape, frozen=True):
    effort: str = ""
    summary: str = ""


_items = Reader(list[_Item])
_parts = Reader(list[_Part])
_tools = Reader(list[_Tool])
_text_settings = Reader(_TextSettings)
_reasoning = Reader(_Reasoning)


def read(request: ParsedRequest) -> tuple[Generation, AnswerWriter]:
    fields = request.fields
    for name in ("previous_response_id", "conversation"):
        if get(fields, name, object):
            raise invalid(name, "responses are not stored; send the whole conversation in 'input'")
    instructions = text(fields.get("instructions"), "instructions")
    messages = [] if instructions == NO_TEXT else [Message("system", instructions)]
    messages += _read_input(fields.get("input"))
    given_tools, reasoning = (
        _tools(fields.get("tools"), "tools"),
        _reasoning(fields.get("reasoning"), "reasoning"),
    )
    tools, declared = _read_tools(given_tools)
    generation = Generation(
        messages,
        values.options(fields, _NUMBERS, _DEFAULTS),
        tools=tools,
        tool_choice=openai_request.tool_choice(fields),
        output_format=output_format(fields),
        think=values.think_of(reasoning.effort),
    )
    alternatives = values.alternatives(fields)
    if alternatives or "message.output_text.logprobs" in (get(fields, "include", list[str]) or ()):
        generation.top_logprobs = alternatives
    settings = _echoed_settings(request, generation, given_tools, reasoning)
    return generation, ResponseWriter(request.model, settings, declared)


def output_format(fields: Fields) -> Raw | None:
    wanted = _text_settings(fields.get("text"), "text").format
    return openai_request.format_of(wanted.type, wanted.schema, "text.format")


def _read_input(given: Raw | None) -> list[Message]:
    if given and values.is_text(given):
        return [] if given == NO_TEXT else [Message("user", given)]
    messages: list[Message] = []
    items = _items(given, "input")
    newest = next((item for item in reversed(items) if item.type == "compaction"), None)
    for item in items:
        if item is newest:  # whose summary covers the earlier ones
            messages += _compacted(item)
        elif item.type != "compaction" and item.type not in _SERVER_ITEMS:
            message = _read_item(item)
            if item.type != "reasoning" or not message.is_empty():
                messages.append(message)
    return whole_turns(messages)


def _read_item(item: _Item) -> Message:
    if item.type == "message" or (item.role and not item.type):
        return _with_content(openai_request.role_of(item.role), item.content)
    if item.type == "reasoning":
        return Message("assistant", thinking=_thinking(item))
    if item.type in ("function_call", "custom_tool_call"):
        if item.type == "function_call":
            arguments = values.arguments(item.arguments, "input.arguments")
        else:
            arguments = Raw(encode({"input": text(item.input, "input.input")}))
        call = ToolCall(item.call_id, _flat_name(item.namespace, item.name), arguments)
        return Message("assistant", tool_calls=[call])
    if item.type in ("function_call_output", "custom_tool_call_output"):
        result = _with_content("tool", item.output)
        result.tool_call_id = item.call_id
        return result
    raise invalid("input", f"unknown input item type '{item.type[:64]}'")


def _compacted(item: _Item) -> list[Message]:
    """What Ollama's /v1/responses/compact left of a conversation. It is plain JSON, not encrypted."""
    try:
        state = read_fields(values.decode_text(text(item.encrypted_content, "input")).encode())
    except GatewayError:
        state = {}
    if (get(state, "type", object), get(state, "version", object)) != ("ollama_compaction", 1):
        raise invalid("input", "a compaction item can be read only if Ollama wrote it; send the conversation")
    summary = values.paragraphs([_SUMMARY_HEADING, text(state.get("summary"), "input.summary")])
    return [Message("user", summary), *ollama_request.read_messages(state.get("retained"))]


def _thinking(item: _Item) -> Text:
    """The readable reasoning. Ollama and Corral also put it into `encrypted_content`, as it is."""
    for parts in (item.content, item.summary):
        if texts := [text(part.text, _CONTENT) for part in _parts(parts, _CONTENT)]:
            return values.joined(texts, rb"\n\n")
    return text(item.encrypted_content, "input.encrypted_content")


def _with_content(role: str, content: Raw) -> Message:
    if values.is_text(content):
        return Message(role, content)
    texts, media = [], []
    for part in _parts(content, _CONTENT):
        if part.type in ("input_text", "output_text", "refusal"):
            texts.append(text(part.text or part.refusal, _CONTENT))
        elif part.type == "input_image":
            media.append(values.image_in_url(part.image_url, "image_url"))
        else:
            raise invalid(_CONTENT, f"a part of type '{part.type[:64]}' is not supported")
    return Message(role, values.joined(texts), media=media)


def _read_tools(given: list[_Tool]) -> tuple[list[Tool], dict[str, DeclaredTool]]:
    """The tools as functions, and by each function's name what the client declared.

    The other types are tools that OpenAI runs itself. Here nobody would, so the model is not offered them.
    """
    tools, declared = [], {}
    for entry in given:
        is_namespace = entry.type == "namespace"
        namespace = values.repeated_name(entry.name, "tools.name") if is_namespace else ""
        for tool in _tools(entry.tools, "tools") if is_namespace else [entry]:
            name = _flat_name(namespace, tool.name)
            if tool.type == "custom":
                tools.append(functions.tool(name, _custom_description(tool), _CUSTOM_PARAMETERS))
            elif tool.type in ("function", ""):
                tools.append(functions.tool(name, tool.description, tool.parameters))
            elif tool.type == "namespace":
                raise invalid("tools", "a namespace cannot hold another")
            else:
                continue
            declared[name] = DeclaredTool(tool.name, namespace, tool.type == "custom")
    return tools, declared


def _flat_name(namespace: str, name: str) -> str:
    """A function's name, in the characters that every server allows."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def _custom_description(tool: _Tool) -> Text:
    parts = [text(tool.description, "tools.description")]
    if tool.format.definition:
        parts.append(values.as_text(f"The input must match this {tool.format.syntax} grammar:"))
        parts.append(text(tool.format.definition, "tools.format"))
    return values.joined(parts, rb"\n")


def _echoed_settings(
    request: ParsedRequest, generation: Generation, tools: list[_Tool], reasoning: _Reasoning
) -> Fields:
    """The settings that a response repeats."""
    names = ("type", "name", "description", "strict", "parameters")
    fields, options, choice = request.fields, generation.options, generation.tool_choice
    asked = present(effort=reasoning.effort, summary=reasoning.summary)
    if asked and request.stream:  # where Ollama writes both keys
        asked = {"effort": None, "summary": None} | asked
    instructions = text(fields.get("instructions"), "instructions")
    return {
        "instructions": None if instructions == NO_TEXT else instructions,
        "tools": _one_line([{name: getattr(tool, name) for name in names} for tool in tools]),
        "tool_choice": {"type": "function", "name": choice.name} if choice.name else choice.mode,
        "parallel_tool_calls": choice.parallel is not False,
        "truncation": get(fields, "truncation", str) or "disabled",
        "text": _one_line(_text_settings(fields.get("text"), "text")),
        "temperature": options["temperature"],
        "top_p": options.get("top_p", 1.0),
        "top_logprobs": generation.top_logprobs or 0,
        "reasoning": asked or None,
        "max_output_tokens": options.get("num_predict"),
    }


def _one_line(value: object) -> Raw:
    """The value without the client's line breaks, which would end an event."""
    return Raw(msgspec.json.format(encode(value), indent=-1))
