"""Reading requests to Anthropic's Messages API."""

from msgspec import Raw

from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import Fields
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
    ToolChoice,
)
from corral_gateway.wire.translation.clients import functions
from corral_gateway.wire.translation.clients.anthropic_reply import MessageWriter
from corral_gateway.wire.translation.clients.turns import whole_turns
from corral_gateway.wire.translation.values import Reader, Shape, invalid, text

_NUMBERS = (
    ("max_tokens", "num_predict", int),
    ("temperature", "temperature", float),
    ("top_p", "top_p", float),
    ("top_k", "top_k", int),
)
# Anthropic runs these tools itself. Here nobody would answer a call, so the model is not offered them.
_SERVER_TOOLS = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset", "advisor")
_TOOL_MODES = {"any": "required", "tool": "required", "none": "none"}
_THINKING = {"enabled": True, "disabled": False}
_LEVELS = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "max"}
# A refusal would end an agent's session, as the document stays in its history.
_UNREAD_DOCUMENT = values.as_text("[A document was attached here, in a format that you cannot read.]")
_BLANK_LINE = values.as_text("\n\n")
_READABLE = ("text", "image", "document", "search_result", "web_search_result")
_CONTENT = "messages.content"


class _Message(Shape, frozen=True):
    role: str = ""
    content: Raw = Raw()


class _Source(Shape, frozen=True):
    type: str = ""
    media_type: Raw = Raw()
    data: Raw = Raw()
    content: Raw = Raw()


class _Block(Shape, frozen=True):
    type: str = ""
    text: Raw = Raw()
    thinking: Raw = Raw()
    signature: Raw = Raw()
    source: Raw = Raw()
    id: str = ""
    name: str = ""
    input: Raw = Raw()
    tool_use_id: str = ""
    content: Raw = Raw()
    is_error: Raw = Raw()
    title: Raw = Raw()
    context: Raw = Raw()
    url: Raw = Raw()
    cache_control: Raw = Raw()


class _Tool(Shape, frozen=True):
    type: str = ""
    name: str = ""
    description: Raw = Raw()
    input_schema: Raw = Raw()
    cache_control: Raw = Raw()


class _ToolChoice(Shape, frozen=True):
    type: str = ""
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Shape, frozen=True):
    type: str = ""
    budget_tokens: Raw = Raw()


class _Format(Shape, frozen=True):
    type: str = ""
    schema: Raw = Raw()


class _OutputConfig(Shape, frozen=True):
    effort: str = ""
    format: Raw = Raw()


_messages = Reader(list[_Message])
_block = Reader(_Block)
_block_list = Reader(list[_Block])
_source = Reader(_Source)
_tools = Reader(list[_Tool])
_tool_choice = Reader(_ToolChoice)
_thinking = Reader(_Thinking)
_format = Reader(_Format)
_output_config = Reader(_OutputConfig)


def read(request: ParsedRequest) -> tuple[Generation, AnswerWriter]:
    fields = request.fields
    options = values.options(fields, _NUMBERS, {}) | values.stop_option(fields, "stop_sequences")
    if options.get("num_predict", 0) <= 0:
        raise GatewayError(400, "max_tokens is required and must be positive")
    if not (given := _messages(fields.get("messages"), "messages")):
        raise GatewayError(400, "messages is required")
    system = _plain_text(fields.get("system"), "system")
    messages = [] if system == NO_TEXT else [Message("system", system)]
    for message in given:
        messages += _read_message(message)
    choice = _tool_choice(fields.get("tool_choice"), "tool_choice")
    parallel = False if choice.disable_parallel_tool_use else None
    generation = Generation(
        whole_turns(messages),
        options,
        tools=_read_tools(fields),
        tool_choice=ToolChoice(_TOOL_MODES.get(choice.type, "auto"), choice.name, parallel),
        output_format=output_format(fields),
        think=_think(fields),
        must_think=False,  # Claude Code asks every model to think
    )
    return generation, MessageWriter(request)


def output_format(fields: Fields) -> Raw | None:
    given = _output_config(fields.get("output_config"), "output_config").format or fields.get("output_format")
    return values.json_object(_format(given, "output_config.format").schema, "output_config.format")


def _think(fields: Fields) -> bool | str | None:
    think = _THINKING.get(_thinking(fields.get("thinking"), "thinking").type)
    effort = _output_config(fields.get("output_config"), "output_config").effort
    return _LEVELS.get(effort.strip().lower()) if think is None else think


def _read_tools(fields: Fields) -> list[Tool]:
    return [
        functions.tool(tool.name, tool.description, tool.input_schema)
        for tool in _tools(fields.get("tools"), "tools")
        if not tool.type.startswith(_SERVER_TOOLS)
    ]


def _blocks(content: Raw | None, field: str) -> list[_Block]:
    if content and values.is_text(content):
        return [_Block("text", content)]
    return [_block(content, field)] if values.is_object(content) else _block_list(content, field)


def _plain_text(content: Raw | None, field: str) -> Text:
    return values.joined([text(part.text, field) for part in _blocks(content, field) if part.type == "text"])


def _read_message(given: _Message) -> list[Message]:
    """The message, and one more for each result of a tool that it holds."""
    role, blocks = given.role.lower(), _blocks(given.content, _CONTENT)
    message, thoughts, calls, results = _visible(role, blocks), [], [], []
    for block in blocks:
        if block.type == "thinking":
            thoughts.append(text(block.thinking, _CONTENT))
        elif block.type.endswith("tool_use"):
            if not (block.id and block.name):
                raise invalid(_CONTENT, "a tool_use block needs an 'id' and a 'name'")
            calls.append(ToolCall(block.id, block.name, values.arguments(block.input, _CONTENT)))
        elif block.type.endswith("tool_result"):
            results.append(_result(block.content))
            results[-1].tool_call_id = block.tool_use_id
    message.thinking, message.tool_calls = values.paragraphs(thoughts), calls
    own = [] if message.is_empty() else [message]
    return results + own if role == "user" else own + results


def _result(content: Raw) -> Message:
    """A tool's result. One that has no readable block, such as a function's own JSON, is read as written."""
    try:
        blocks = _blocks(content, _CONTENT)
    except GatewayError:
        blocks = [_Block()]
    if blocks and not any(block.type in _READABLE for block in blocks):
        return Message("tool", values.as_text(str(content, "utf-8")))
    return _visible("tool", blocks)


def _visible(role: str, blocks: list[_Block]) -> Message:
    """A message with the texts and images of the blocks."""
    texts: list[Text] = []
    media: list[Text] = []
    for block in blocks:
        if block.type == "text":
            texts.append(text(block.text, _CONTENT))
        elif block.type == "image":
            source = _source(block.source, "source")
            if source.type != "base64":
                raise invalid("source", "invalid image source: only base64 images are supported")
            media.append(text(source.data, "source.data"))
        elif block.type in ("document", "search_result"):
            document = _document(block)
            if texts and texts[-1] is not _BLANK_LINE:
                texts.append(_BLANK_LINE)
            texts += document.content, _BLANK_LINE
            media += document.media
        elif block.type == "web_search_result":
            title, url = (values.decode_text(text(part, _CONTENT)) for part in (block.title, block.url))
            texts.append(values.as_text(f"- {title}: {url}\n"))
    return Message(role, values.joined(texts), media=media)


def _document(block: _Block) -> Message:
    """A document or a search result, below its title and what the client says of its origin."""
    if block.type == "search_result":
        origin, source = block.source, _Source("content", content=block.content)
    else:
        origin, source = block.context, _source(block.source, "source")
    if source.type == "content":
        parts = _blocks(source.content, "source.content")
        document = _visible("", [part for part in parts if part.type in ("text", "image")])
    else:
        document = Message(
            "", text(source.data, "source.data") if source.type == "text" else _UNREAD_DOCUMENT
        )
    heading = text(block.title, "title"), text(origin, _CONTENT)
    document.content = values.paragraphs([*heading, document.content])
    return document
