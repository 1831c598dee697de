"""Translating a conversation and its tools from Ollama's form to OpenAI's."""

import base64
import re
from collections import OrderedDict, defaultdict, deque
from typing import Any, TypeVar

import msgspec

from corral_gateway.errors import GatewayError
from corral_gateway.wire.body import Fields, encode, get

T = TypeVar("T")
Object = dict[str, Any]

_IMAGE_SIGNATURES = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)


class Message(msgspec.Struct):
    role: str = ""
    content: str = ""
    thinking: str = ""
    images: list[str] = []
    tool_calls: list[Object] = []
    tool_name: str = ""
    tool_call_id: str = ""


class _Entry(msgspec.Struct):
    """A tool, or a call of one."""

    function: Object
    id: str = ""


class _Function(msgspec.Struct):
    name: str
    description: str = ""
    parameters: Object = {}
    arguments: Object = {}


class _OpenCalls:
    """The calls that still lack a result. OpenAI pairs the two by id, which Ollama's clients may not send."""

    def __init__(self) -> None:
        self._generated = 0
        self._ids: OrderedDict[str, None] = OrderedDict()
        self._by_name: defaultdict[str, deque[str]] = defaultdict(deque)

    def forget(self) -> None:
        self._ids.clear()
        self._by_name.clear()

    def open(self, given: str, name: str) -> str:
        while not given or given in self._ids:
            given = self._generate_id()
        self._ids[given] = None
        self._by_name[name].append(given)
        return given

    def close(self, result: Message) -> str:
        """The id of the call that a result answers, found by id, else by the tool's name, else in order."""
        found, named = result.tool_call_id, self._by_name[result.tool_name]
        while found not in self._ids and named:
            found = named.popleft()
        if found in self._ids:
            del self._ids[found]
            return found
        return self._ids.popitem(last=False)[0] if self._ids else result.tool_call_id or self._generate_id()

    def _generate_id(self) -> str:
        # Ids repeat on every turn, for the server's prompt cache. Mistral's templates want nine characters.
        self._generated += 1
        return f"call{self._generated:05}"


def read_messages(fields: Fields) -> list[Message]:
    return [_read(message, Message, "messages") for message in get(fields, "messages", list[Object]) or ()]


def openai_messages(messages: list[Message]) -> list[Object]:
    calls, translated = _OpenCalls(), []
    for message in messages:
        out: Object = {"role": message.role.lower(), "content": _content(message)}
        if message.thinking:
            out["reasoning_content"] = message.thinking
        if message.tool_calls:
            calls.forget()
            out["tool_calls"] = [_tool_call(call, calls) for call in message.tool_calls]
        if out["role"] == "tool":
            out["tool_call_id"] = calls.close(message)
        translated.append(out)
    return translated


def openai_tools(fields: Fields) -> list[Object]:
    tools = []
    for tool in get(fields, "tools", list[Object]) or ():
        function = _read(_read(tool, _Entry, "tools").function, _Function, "tools")
        # Go's clients write out the parts that they did not set.
        given = {name: value for name, value in function.parameters.items() if value not in (None, "")}
        parameters = {"type": "object", "properties": {}} | given
        described = {"name": function.name, "description": function.description, "parameters": parameters}
        tools.append({"type": "function", "function": described})
    return tools


def _read(value: Object, type_: type[T], field: str) -> T:
    """Reads an object as Go reads a struct: keys in any case, and null for absent."""
    try:
        return msgspec.convert(
            {key.casefold(): item for key, item in value.items() if item is not None}, type_
        )
    except msgspec.ValidationError as error:
        raise GatewayError(400, f"invalid field '{field}': {error}") from None


def _tool_call(value: Object, calls: _OpenCalls) -> Object:
    call = _read(value, _Entry, "tool_calls")
    function = _read(call.function, _Function, "tool_calls")
    return {
        "id": calls.open(call.id, function.name),
        "type": "function",
        "function": {"name": function.name, "arguments": encode(function.arguments).decode()},
    }


def _content(message: Message) -> str | list[Object]:
    if not message.images:
        return message.content
    # Ollama, too, puts images before the text.
    parts: list[Object] = [{"type": "image_url", "image_url": {"url": _data_url(i)}} for i in message.images]
    return [*parts, {"type": "text", "text": message.content}] if message.content else parts


def _data_url(image: str) -> str:
    image = image.replace("\r", "").replace("\n", "")
    try:
        signature = _IMAGE_SIGNATURES.match(base64.b64decode(image, validate=True))
    except ValueError:
        raise GatewayError(400, "invalid field 'images': an image is not base64") from None
    if signature is None:
        raise GatewayError(400, "invalid field 'images': an image is not PNG, JPEG, GIF or WebP")
    return f"data:image/{signature.lastgroup};base64,{image}"
